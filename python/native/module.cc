// The extension module lockstep._runtime. python/lockstep/_runtime.pyi has its types.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "nanobind/nanobind.h"
#include "nanobind/stl/filesystem.h"
#include "nanobind/stl/map.h"
#include "nanobind/stl/optional.h"
#include "nanobind/stl/pair.h"
#include "nanobind/stl/set.h"
#include "nanobind/stl/string.h"
#include "nanobind/stl/vector.h"
#include "python/native/client.h"
#include "python/native/errors.h"
#include "python/native/interrupt.h"
#include "python/native/job.h"
#include "python/native/tensors.h"
#include "runtime/base/status.h"

namespace lockstep::python {
namespace {

namespace nb = nanobind;
using runtime::Job;
using runtime::PlanId;
using runtime::Seconds;
using Names = std::vector<std::string>;
using Path = std::filesystem::path;

// How a method of a Client is called.
struct Call {
  // If all the job's processes must make the call, a description that they compare first. A failure
  // then ends the job.
  std::optional<std::string> together;
  bool interruptible;  // by Ctrl-C

  [[nodiscard]] const std::atomic<bool>* interrupt() const {
    return interruptible ? &InterruptWatch::flag() : nullptr;
  }

  template <typename Work>
  auto Make(Client& client, const Work& work) const {
    return WithoutGil([&]() -> decltype(work()) {
      std::optional<InterruptWatch> watch;
      if (interruptible) watch.emplace();
      Job& job = client.job();
      job.InterruptWith([flag = interrupt()] {
        return flag != nullptr && *flag ? absl::CancelledError("stopped by Ctrl-C")
                                        : absl::OkStatus();
      });
      if (!together) return work();
      auto result = runtime::CatchExceptions([&]() -> decltype(work()) {
        LOCKSTEP_RETURN_IF_ERROR(RequireSameCall(job, *together));
        return work();
      });
      if constexpr (std::is_same_v<decltype(result), absl::Status>) {
        return result.ok() ? result : Leave(job, result);
      } else {
        return result.ok() ? std::move(result) : Leave(job, result.status());
      }
    });
  }
};

void BindPlans(nb::module_& module) {
  nb::enum_<plan::StateKind> kinds(module, "StateKind");
  for (const plan::StateKind kind : plan::EnumValuesStateKind())
    kinds.value(plan::EnumNameStateKind(kind), kind);
  nb::class_<StateInfo>(module, "StateInfo")
      .def_ro("names", &StateInfo::names)
      .def_ro("kind", &StateInfo::kind)
      .def_ro("divided", &StateInfo::divided)
      .def_ro("rows", &StateInfo::rows)
      .def_ro("inner", &StateInfo::inner)
      .def_ro("stage", &StateInfo::stage)
      .def_ro("written", &StateInfo::written)
      .def_ro("lent", &StateInfo::lent);
  nb::class_<PlanInfo>(module, "PlanInfo")
      .def_ro("id", &PlanInfo::id)
      .def_ro("states", &PlanInfo::states)
      .def_ro("outputs", &PlanInfo::outputs)
      .def_ro("recipe", &PlanInfo::recipe);
}

nb::object Step(Client& client, const Call& call, PlanId id, const Arrays& arrays, bool own_rows,
                const std::optional<std::pair<int64_t, int64_t>>& within, bool announced,
                const Arrays& next_arrays) {
  const runtime::TensorMap batch = ViewsOf(arrays, Memory::kAny);
  const runtime::TensorMap next = ViewsOf(next_arrays, Memory::kAny);
  runtime::StepRequest request{.plan = id,
                               .batch = &batch,
                               .own_rows = own_rows,
                               .next_batch = [&] { return next.empty() ? nullptr : &next; },
                               .announced = announced,
                               .interrupt = call.interrupt()};
  if (within) request.within = {within->first, within->second};
  StepResult result = call.Make(client, [&] { return client.Step(request); });
  if (auto* outputs = std::get_if<0>(&result)) return nb::cast(HandOverAll(std::move(*outputs)));
  return nb::cast(std::get<1>(result));
}

void BindCheckpoint(nb::module_& module) {
  using runtime::Checkpoint;
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_prop_ro("names",
                   [](const Checkpoint& checkpoint) {
                     nb::list names;
                     for (const runtime::SavedState& state : checkpoint.manifest().states)
                       names.append(Decoded(state.names[0]));
                     return names;
                   })
      .def("read", [](const Checkpoint& checkpoint, size_t place) {
        return HandOver(WithoutGil([&] { return runtime::ReadSaved(checkpoint, place); }));
      });
}

void BindClient(nb::module_& module) {
  nb::class_<Call>(module, "Call")
      .def(nb::init<std::optional<std::string>, bool>(), nb::arg("together").none(),
           nb::arg("interruptible"));
  nb::class_<Client>(module, "Client")
      .def("__init__",
           [](Client* client, Job& job, std::string devices, std::string split,
              std::string memory_limit, double timeout) {
             new (client) Client(job, {std::move(devices), std::move(split),
                                       std::move(memory_limit), Seconds(timeout)});
           })
      .def_prop_ro("ranks", &Client::ranks)
      .def("share",
           [](Client& client, const Call& call, const nb::bytes& own) {
             const std::string_view text(own.c_str(), own.size());
             nb::list all;
             for (const std::string& each :
                  call.Make(client, [&] { return client.job().Share(text); }))
               all.append(nb::bytes(each.data(), each.size()));
             return all;
           })
      .def("add_plan",
           [](Client& client, const Call& call, const Path& path,
              const std::map<std::string, StateRef>& aliases, const Arrays& arrays) {
             const runtime::TensorMap offered = ViewsOf(arrays, Memory::kAny);
             return call.Make(client, [&] { return client.AddPlan(path, aliases, offered); });
           })
      .def("move",
           [](Client& client, PlanId id, const std::string& name, const ArrayArgument& array) {
             return Check(client.Move(id, name, ViewNamed(name, array, Memory::kAny)));
           })
      .def("admits", [](const Client& client, PlanId id,
                        const Arrays& arrays) { return client.Admits(id, ViewsOf(arrays)); })
      .def("step", &Step, nb::arg("call"), nb::arg("plan"), nb::arg("batch"), nb::arg("own_rows"),
           nb::arg("within").none(), nb::arg("announced"), nb::arg("next_batch"))
      .def("read_numbers", [](Client& client, PlanId id,
                              const Names& names) { return Check(client.ReadNumbers(id, names)); })
      .def("write_numbers",
           [](Client& client, PlanId id, const std::map<std::string, double>& numbers) {
             Check(client.WriteNumbers(id, numbers));
           })
      .def("read",
           [](Client& client, const Call& call, PlanId id, const Names& names) {
             return HandOverAll(call.Make(client, [&] { return client.Read(id, names); }));
           })
      .def("holds",
           [](Client& client, const Call& call, PlanId id, const std::string& name,
              const ArrayArgument& array) {
             const runtime::TensorView tensor = ViewNamed(name, array);
             return call.Make(client, [&] { return client.Holds(id, name, tensor); });
           })
      .def("write",
           [](Client& client, const Call& call, PlanId id, const Names& names,
              const Arrays& arrays) {
             const runtime::TensorMap tensors = ViewsOf(arrays);
             call.Make(client,
                       [&] { return client.Write(id, names, tensors, call.together.has_value()); });
           })
      .def("save",
           [](Client& client, const Call& call, PlanId id, const Path& path,
              const std::set<std::string>& omitted, const Arrays& added) {
             const runtime::Amendments amendments{omitted, ViewsOf(added)};
             call.Make(client, [&] { return client.Save(id, path, amendments); });
           })
      .def("open",
           [](Client& client, const Call& call, const Path& path) {
             return call.Make(client, [&] { return runtime::OpenVerified(client.job(), path); });
           })
      .def("restore",
           [](Client& client, const Call& call, PlanId id, const runtime::Checkpoint& checkpoint,
              const std::set<std::string>& ignored) {
             nb::list warnings;
             for (const std::string& warning :
                  call.Make(client, [&] { return client.Restore(id, checkpoint, ignored); }))
               warnings.append(Decoded(warning));
             return warnings;
           });
}

}  // namespace
}  // namespace lockstep::python

NB_MODULE(_runtime, module) {
  // A job, and a client that a forked or exiting process gives up, are left alive on purpose.
  nanobind::set_leak_warnings(false);
  lockstep::python::BindJob(module);
  lockstep::python::BindPlans(module);
  lockstep::python::BindCheckpoint(module);
  lockstep::python::BindClient(module);
}
