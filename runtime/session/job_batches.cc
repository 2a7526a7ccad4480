#include "runtime/session/job_batches.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "runtime/backends/host_view.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/text.h"
#include "runtime/distributed/job/differences.h"
#include "runtime/io/files.h"
#include "runtime/plan/access.h"
#include "runtime/session/job_outputs.h"

namespace lockstep::runtime {
namespace {

// What the processes that have data tell about one input. Both are by process.
struct Survey {
  const plan::Input* input;
  std::map<int, std::vector<int64_t>> shapes;
  std::map<int, int64_t> hashes;

  [[nodiscard]] std::string name() const { return input->name()->str(); }
};

// The inputs with a batch axis are hashed only if `whole`.
absl::StatusOr<std::vector<Survey>> SurveyInputs(Job& job, const plan::Program& program,
                                                 const TensorMap* own, bool whole) {
  std::vector<int64_t> words = {own != nullptr ? 1 : 0};
  std::vector<Survey> surveys;
  for (const plan::Input* input : *program.inputs()) {
    surveys.push_back({input});
    if (own == nullptr) {
      words.resize(words.size() + 1 + input->shape()->size());
      continue;
    }
    const TensorView& tensor = own->at(input->name()->str());
    uint64_t hash = 0;
    if (job.processes() > 1 && (whole || input->batch_axis() < 0)) {
      LOCKSTEP_ASSIGN_OR_RETURN(const HostView host, HostView::Of(tensor));
      hash = HashOf(host.view().bytes);
    }
    words.push_back(static_cast<int64_t>(hash));
    words.insert(words.end(), tensor.shape.begin(), tensor.shape.end());
  }
  // The states are whole again, so nothing is lost by giving up from here to the next Commit.
  job.set_interruptible(true);
  LOCKSTEP_ASSIGN_OR_RETURN(const auto all, job.ShareWords(words));
  for (int process = 0; process < job.processes(); ++process) {
    auto word = all[process].begin();
    if (*word++ == 0) continue;
    for (Survey& survey : surveys) {
      survey.hashes[process] = *word++;
      const auto end = word + survey.input->shape()->size();
      survey.shapes[process].assign(std::exchange(word, end), end);
    }
  }
  return surveys;
}

template <typename Value, typename Spell>
std::string Differences(const std::map<int, Value>& values, const Spell& spell) {
  std::map<int, std::string> texts;
  for (const auto& [process, value] : values) texts[process] = spell(value);
  return DescribeDifferences(texts);
}

// Empty if the input is identical everywhere.
std::string HowItDiffers(const Survey& survey) {
  std::string shapes =
      Differences(survey.shapes, [](const auto& shape) { return "shape " + FormatShape(shape); });
  if (!shapes.empty()) return shapes;
  return Differences(survey.hashes, [](int64_t hash) {
    return absl::StrFormat("values with checksum %016x", hash);
  });
}

absl::Status CheckOwn(const plan::Program& program, const Survey& survey) {
  const plan::Input& input = *survey.input;
  if (input.batch_axis() < 0) {
    const std::string differences = HowItDiffers(survey);
    if (differences.empty()) return absl::OkStatus();
    return Invalid("input ", Quoted(survey.name()), " has no batch axis, so it must be identical ",
                   "in every process, but it has ", differences);
  }
  for (uint32_t axis = 0; axis < input.shape()->size(); ++axis) {
    if (std::cmp_equal(axis, input.batch_axis())) continue;
    const std::string differences =
        Differences(survey.shapes, [&](const auto& shape) { return absl::StrCat(shape[axis]); });
    const uint32_t size = input.shape()->Get(axis)->size();
    // A wrong extent on a fixed or a ragged axis is for the process that has it to explain.
    if (differences.empty() || SymbolsIn(program, size).empty() || IsRagged(program, size))
      continue;
    return Invalid("the processes disagree about axis ", axis, " of input ", Quoted(survey.name()),
                   ": it is ", differences,
                   "\nnote: pad them alike, or let them differ: lockstep compile --ragged ",
                   survey.name(), "=", axis);
  }
  return absl::OkStatus();
}

// Gives the processes that have run out an input like that of the first which has not.
absl::Status FillIn(Job& job, const Survey& survey, bool has_data, TensorSet& contents) {
  const auto& [donor, shape] = *survey.shapes.begin();
  Tensor tensor{survey.input->dtype(), shape, {}};
  if (survey.input->batch_axis() >= 0) {
    tensor.shape[survey.input->batch_axis()] = 0;
  } else {
    LOCKSTEP_ASSIGN_OR_RETURN(
        const HostView own,
        HostView::Of(job.process() == donor ? contents.tensors.at(survey.name()) : TensorView()));
    LOCKSTEP_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                              job.Share(AsText(own.view().bytes)));
    const std::span<const std::byte> bytes = AsBytes(all[donor]);
    tensor.bytes.assign(bytes.begin(), bytes.end());
  }
  if (!has_data) contents.Keep(survey.name(), std::move(tensor));
  return absl::OkStatus();
}

// Those of the pool's processes that have data.
std::map<int, std::vector<int64_t>> ShapesIn(const Survey& survey, Pool pool) {
  return {survey.shapes.lower_bound(pool.first),
          survey.shapes.lower_bound(pool.first + pool.processes)};
}

absl::Status CheckPoolable(const Survey& survey, Pool pool) {
  for (uint32_t axis = 0; axis < survey.input->shape()->size(); ++axis) {
    if (std::cmp_equal(axis, survey.input->batch_axis())) continue;
    const std::string differences = Differences(
        ShapesIn(survey, pool), [&](const auto& shape) { return absl::StrCat(shape[axis]); });
    if (differences.empty()) continue;
    return Invalid("processes that hold parts of one replica disagree about axis ", axis,
                   " of input ", Quoted(survey.name()), ": it is ", differences,
                   "\nnote: pad them alike, or give each process whole replicas");
  }
  return absl::OkStatus();
}

// Replaces this process's rows of an input with those of its whole pool.
absl::Status PoolRows(Job& job, const Survey& survey, Pool pool, TensorSet& contents) {
  const size_t axis = survey.input->batch_axis();
  LOCKSTEP_ASSIGN_OR_RETURN(const HostView host, HostView::Of(contents.tensors.at(survey.name())));
  TensorView own = host.view();
  std::vector<int64_t> rows(job.processes());
  for (const auto& [process, shape] : ShapesIn(survey, pool)) {
    rows[process] = shape[axis];
    own.shape = shape;  // A process that has run out may have that of another pool.
  }
  own.shape[axis] = rows[job.process()];
  LOCKSTEP_ASSIGN_OR_RETURN(Tensor pooled, JoinInPool(job, pool, own, axis, rows));
  contents.Keep(survey.name(), std::move(pooled));
  return absl::OkStatus();
}

}  // namespace

absl::Status RequireSameBatch(Job& job, const plan::Program& program, const TensorMap& batch) {
  if (job.processes() == 1) return absl::OkStatus();
  LOCKSTEP_ASSIGN_OR_RETURN(const auto surveys, SurveyInputs(job, program, &batch, /*whole=*/true));
  for (const Survey& survey : surveys) {
    if (const std::string differences = HowItDiffers(survey); !differences.empty()) {
      return Invalid("the processes read different data: input ", Quoted(survey.name()), " has ",
                     differences, "\nnote: if each is to read its own, put {rank} in --data");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<OwnBatch> JoinBatches(Job& job, const plan::Program& program, const TensorMap* own,
                                     std::span<const Pool> pools) {
  LOCKSTEP_ASSIGN_OR_RETURN(const auto surveys, SurveyInputs(job, program, own, /*whole=*/false));
  const auto counted = std::ranges::find_if(
      surveys, [](const Survey& survey) { return survey.input->batch_axis() >= 0; });
  if (counted == surveys.end()) {
    return Invalid("no input has a batch axis, so the processes cannot bring rows of their own");
  }
  if (counted->shapes.empty()) return Invalid("no process has a batch");
  for (const Survey& survey : surveys) {
    LOCKSTEP_RETURN_IF_ERROR(CheckOwn(program, survey));
    for (size_t first = 0; first < pools.size(); first += pools[first].processes)
      LOCKSTEP_RETURN_IF_ERROR(CheckPoolable(survey, pools[first]));
  }

  const Pool pool = pools.empty() ? Pool{job.process()} : pools[job.process()];
  OwnBatch batch;
  for (const auto& [process, shape] : counted->shapes) {
    const int64_t rows = shape[counted->input->batch_axis()];
    if (process < pool.first) {
      batch.part.own.first += rows;
    } else if (process < pool.first + pool.processes) {
      batch.part.own.count += rows;
    }
    batch.part.total += rows;
  }
  if (own != nullptr) batch.contents.tensors = *own;
  for (const Survey& survey : surveys) {
    if (std::ssize(survey.shapes) < job.processes())
      LOCKSTEP_RETURN_IF_ERROR(FillIn(job, survey, own != nullptr, batch.contents));
    if (!pools.empty() && survey.input->batch_axis() >= 0)
      LOCKSTEP_RETURN_IF_ERROR(PoolRows(job, survey, pool, batch.contents));
  }
  return batch;
}

}  // namespace lockstep::runtime
