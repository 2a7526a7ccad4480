#include "runtime/train/step_driver.h"

#include "absl/strings/str_cat.h"
#include "runtime/base/status.h"
#include "runtime/data/dataset.h"
#include "runtime/session/job_batches.h"

namespace lockstep::runtime {

absl::Status TakeStep(Session& session, Job& job, const StepRequest& request) {
  const plan::Program& program = session.program(request.plan);
  const auto in_step = [&](const absl::Status& status) {
    return request.name.empty() ? status : WithContext(request.name, status);
  };
  const auto in_batch = [&](const absl::Status& status) {
    if (status.ok() || request.origin.empty()) return in_step(status);
    return WithContext(absl::StrCat(request.name, " (", request.origin, ")"), status);
  };

  TensorSet batch;
  if (request.batch != nullptr) {
    batch.tensors = *request.batch;
    LOCKSTEP_RETURN_IF_ERROR(in_batch(CountRows(program, batch.tensors).status()));
    LOCKSTEP_RETURN_IF_ERROR(in_batch(ConvertInputs(program, batch)));
  }

  StepOptions options{.within = request.within,
                      .announced = request.announced,
                      .plan = request.plan,
                      .interrupt = request.interrupt,
                      .check_copy = request.check_copy};
  const std::vector<Pool>& pools = session.assignment().pools();
  // Rows that have yet to be pooled cannot be sent ahead.
  const bool pooled = request.own_rows && !pools.empty();
  if (request.next_batch && session.assignment().backend() == plan::Backend::Cuda && !pooled)
    options.next = request.next_batch();
  if (request.own_rows && job.processes() > 1) {
    const absl::StatusOr<OwnBatch> own =
        JoinBatches(job, program, request.batch != nullptr ? &batch.tensors : nullptr, pools);
    if (!own.ok()) return in_step(own.status());
    options.part = own->part;
    return in_batch(session.Step(own->contents.tensors, options));
  }
  LOCKSTEP_RETURN_IF_ERROR(in_step(RequireSameBatch(job, program, batch.tensors)));
  return in_batch(session.Step(batch.tensors, options));
}

}  // namespace lockstep::runtime
