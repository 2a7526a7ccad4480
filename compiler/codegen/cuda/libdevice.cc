#include "compiler/codegen/cuda/libdevice.h"

#ifdef LOCKSTEP_LIBDEVICE
#define LOCKSTEP_QUOTE(text) #text
#define LOCKSTEP_INCLUDE(path) ".incbin \"" LOCKSTEP_QUOTE(path) "\"\n"
#else
#define LOCKSTEP_INCLUDE(path)
#endif

asm(".pushsection .rodata\n.balign 16\nlockstep_libdevice:\n" LOCKSTEP_INCLUDE(
    LOCKSTEP_LIBDEVICE) "lockstep_libdevice_end:\n.popsection");

extern "C" [[gnu::visibility("hidden")]] const char lockstep_libdevice[], lockstep_libdevice_end[];

namespace lockstep::cuda {

std::string_view libdevice() { return {&lockstep_libdevice[0], &lockstep_libdevice_end[0]}; }

}  // namespace lockstep::cuda
