#include "runtime/io/mapping_guard.h"

#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <csignal>
#include <cstdint>

namespace lockstep::runtime {

// Slots are reused and never freed, so that the handler can walk them without a lock.
struct MappingGuard::Slot {
  std::atomic<bool> taken = true;
  std::atomic<bool> faulted = false;
  std::atomic<uintptr_t> begin = 0;
  std::atomic<uintptr_t> end = 0;
  Slot* next = nullptr;
};

namespace {

using Slot = MappingGuard::Slot;

constexpr uintptr_t kPageBytes = 4096;

// A handler has no other way to reach anything.
std::atomic<Slot*> slots = nullptr;

Slot* TakeSlot() {
  for (Slot* slot = slots; slot != nullptr; slot = slot->next) {
    if (!slot->taken && !slot->taken.exchange(true)) return slot;
  }
  auto* slot = new Slot{.next = slots};
  while (!slots.compare_exchange_weak(slot->next, slot)) {
  }
  return slot;
}

extern "C" void ReplaceLostPages(int number, siginfo_t* information, void*) {
  const auto address = reinterpret_cast<uintptr_t>(information->si_addr);
  for (Slot* slot = slots; slot != nullptr && information->si_code > 0; slot = slot->next) {
    const uintptr_t end = slot->end;
    if (address >= end || address < slot->begin || end != slot->end) continue;
    slot->faulted = true;
    const uintptr_t page = address - address % kPageBytes;
    if (mmap(std::bit_cast<void*>(page), end - page, PROT_READ,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
      return;
    }
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

void MappingGuard::InstallHandler() {
  struct sigaction action{};
  action.sa_sigaction = ReplaceLostPages;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

MappingGuard::MappingGuard(std::span<const std::byte> mapping) : slot_(TakeSlot()) {
  slot_->faulted = false;
  slot_->begin = reinterpret_cast<uintptr_t>(mapping.data());
  slot_->end = slot_->begin + mapping.size();
}

bool MappingGuard::faulted() const { return slot_ != nullptr && slot_->faulted; }

void MappingGuard::Release::operator()(Slot* slot) const {
  slot->end = 0;
  slot->taken = false;
}

}  // namespace lockstep::runtime
