#include "runtime/executor/predict_memory.h"

#include <vector>

#include "runtime/base/status.h"
#include "runtime/executor/faults.h"
#include "runtime/executor/library_command.h"
#include "runtime/plan/access.h"

namespace lockstep::runtime {

absl::StatusOr<MemoryStats> PredictMemory(const plan::Program& program,
                                          std::span<const int64_t> symbols, RowRange rows,
                                          Device& device, RankPlace place) {
  DryRegions regions;
  BinAllocator allocator(regions);
  Sizes sizes(program, place);
  LOCKSTEP_RETURN_IF_ERROR(sizes.Bind(symbols, rows));
  std::vector<Allocation> buffers(program.buffers()->size());
  const auto allocate = [&](uint32_t buffer) -> absl::Status {
    LOCKSTEP_ASSIGN_OR_RETURN(buffers[buffer],
                              allocator.Allocate(sizes[program.buffers()->Get(buffer)->bytes()]));
    return absl::OkStatus();
  };

  for (const plan::State* state : *program.states()) {
    LOCKSTEP_RETURN_IF_ERROR(allocator.Allocate(ShardOf(*state, place).bytes).status());
  }
  LOCKSTEP_RETURN_IF_ERROR(allocator.Allocate(std::ssize(FaultTable(program).bytes())).status());
  for (const plan::Input* input : *program.inputs()) {
    LOCKSTEP_RETURN_IF_ERROR(allocate(input->buffer()));
  }
  for (const plan::Command* command : *program.commands()) {
    if (const plan::Allocate* start = command->action_as_Allocate()) {
      LOCKSTEP_RETURN_IF_ERROR(allocate(start->buffer()));
    } else if (const plan::Free* end = command->action_as_Free()) {
      allocator.Free(buffers[end->buffer()]);
    } else if (const plan::ReadSize* read = command->action_as_ReadSize()) {
      LOCKSTEP_RETURN_IF_ERROR(sizes.SetDataSymbol(read->symbol(), symbols[read->symbol()]));
    } else if (LibraryCommand::Covers(*command)) {
      LibraryCommand call(*command);
      LOCKSTEP_RETURN_IF_ERROR(call.Resolve(sizes, device));
      if (call.workspace_bytes() == 0) continue;
      LOCKSTEP_ASSIGN_OR_RETURN(Allocation workspace, allocator.Allocate(call.workspace_bytes()));
      allocator.Free(workspace);
    }
  }
  return allocator.stats();
}

}  // namespace lockstep::runtime
