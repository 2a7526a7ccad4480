// Makes an Intel processor with AVX-512 pass for one with AVX512-BF16, and with AMX too if this is
// built with WITH_AMX. It tells whether code for those is right, and nothing of its speed.
//
//     LD_PRELOAD=bazel-bin/tests/avx512/libamx.so bazel-bin/runtime/backends/cpu/bfloat16_test
//
// Linux makes CPUID fault, if /proc/cpuinfo lists cpuid_fault, and a handler adds the features to
// its answers. Another handler executes the missing instructions, on the registers in its frame.

#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

#ifdef WITH_AMX
constexpr bool kAmx = true;
#else
constexpr bool kAmx = false;
#endif

using Vector = std::array<uint32_t, 16>;
using Arguments = std::array<long, 6>;

long SystemCall(long number, const Arguments& a) {
  long result = 0;
  asm volatile("mov %5, %%r10; mov %6, %%r8; mov %7, %%r9; syscall"
               : "=a"(result)
               : "a"(number), "D"(a[0]), "S"(a[1]), "d"(a[2]), "m"(a[3]), "m"(a[4]), "m"(a[5])
               : "rcx", "r8", "r9", "r10", "r11", "memory");
  return result;
}

bool AllowCpuid(bool allowed) { return SystemCall(SYS_arch_prctl, {ARCH_SET_CPUID, allowed}) == 0; }

template <typename T>
T* At(int64_t address) {
  return std::bit_cast<T*>(address);
}

void AnswerCpuid(int signal, siginfo_t* info, void* context) {
  greg_t* r = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || std::memcmp(At<char>(r[REG_RIP]), "\x0f\xa2", 2) != 0) {
    std::signal(signal, SIG_DFL);
    return;
  }
  const auto leaf = static_cast<uint32_t>(r[REG_RAX]);
  const auto part = static_cast<uint32_t>(r[REG_RCX]);
  uint32_t a = 0, b = 0, c = 0, d = 0;
  AllowCpuid(true);
  __cpuid_count(leaf, part, a, b, c, d);
  AllowCpuid(false);
  if (leaf == 7 && part == 0 && a < 1) a = 1;
  if (leaf == 7 && part == 1) a |= bit_AVX512BF16;
  if (kAmx) {
    constexpr uint32_t kTileLeaf = 0x1d;
    if (leaf == 0 && a < kTileLeaf) a = kTileLeaf;
    if (leaf == 7 && part == 0) d |= 0xf << 22;  // AMX's three parts, and AVX512-FP16
    if (leaf == 7 && part == 1) a |= bit_AVXVNNI;
    if (leaf == kTileLeaf) {
      // One palette, of 8 tiles with 16 rows of 64 bytes.
      a = part == 0 ? 1 : 1024 << 16 | 8192;
      b = part == 0 ? 0 : 8 << 16 | 64;
      c = part == 0 ? 0 : 16;
      d = 0;
    }
  }
  r[REG_RAX] = a, r[REG_RBX] = b, r[REG_RCX] = c, r[REG_RDX] = d;
  r[REG_RIP] += 2;
}

// The registers of a signal's frame, where XSAVE has put them.
class Registers {
 public:
  explicit Registers(mcontext_t& context)
      : general_(context.gregs), saved_(reinterpret_cast<char*>(context.fpregs)) {
    // A part that is marked as unused would be restored as zeros.
    saved_[512] |= static_cast<char>(0xe6);
  }

  greg_t& next_instruction() { return general_[REG_RIP]; }

  greg_t& general(int number) {
    constexpr std::array kLow = {REG_RAX, REG_RCX, REG_RDX, REG_RBX,
                                 REG_RSP, REG_RBP, REG_RSI, REG_RDI};
    return general_[number < 8 ? kLow[number] : REG_R8 + number - 8];
  }

  [[nodiscard]] uint64_t mask(int number) const {
    uint64_t bits = ~uint64_t{0};
    if (number != 0) std::memcpy(&bits, saved_ + 1088 + 8 * number, sizeof bits);
    return bits;
  }

  [[nodiscard]] Vector Read(int number) const {
    Vector value;
    for (int i = 0; i < 4; ++i) std::memcpy(&value[4 * i], Quarter(number, i), 16);
    return value;
  }

  void Write(int number, const Vector& value) {
    for (int i = 0; i < 4; ++i) std::memcpy(Quarter(number, i), &value[4 * i], 16);
  }

 private:
  [[nodiscard]] char* Quarter(int number, int i) const {
    if (number >= 16) return saved_ + 1664 + 64 * (number - 16) + 16 * i;
    if (i >= 2) return saved_ + 1152 + 32 * number + 16 * (i - 2);
    return saved_ + (i == 0 ? 160 : 576) + 16 * number;
  }

  greg_t* general_;
  char* saved_;
};

// What an instruction's ModRM byte and the bytes after it say.
struct Operands {
  int reg = 0, rm = 0;
  bool memory = false;
  int64_t base = 0, index = 0;  // the base includes the displacement, and the index its scale
};

// `extension` is the prefix's second byte, and `unit` scales a short displacement. This also moves
// on to the next instruction.
Operands Decode(Registers& r, const uint8_t* at, int extension, int unit) {
  const auto high = [&](int bit) { return (extension >> bit & 1) != 0 ? 0 : 8; };
  const int mode = *at >> 6;
  const int rm = *at & 7;
  Operands o{.reg = (*at >> 3 & 7) + high(7), .rm = rm + high(5), .memory = mode != 3};
  ++at;
  if (o.memory) {
    int base = rm;
    if (rm == 4) {
      const int index = (*at >> 3 & 7) + high(6);
      if (index != 4) o.index = r.general(index) << (*at >> 6);
      base = *at++ & 7;
    }
    const bool no_base = mode == 0 && base == 5;
    if (!no_base) o.base = r.general(base + high(5));
    if (mode == 1) o.base += static_cast<int8_t>(*at++) * unit;
    if (mode == 2 || no_base) {
      int32_t displacement = 0;
      std::memcpy(&displacement, at, sizeof displacement);
      at += sizeof displacement;
      o.base += displacement + (no_base && rm == 5 ? std::bit_cast<int64_t>(at) : 0);
    }
  }
  r.next_instruction() = std::bit_cast<greg_t>(at);
  return o;
}

// These instructions take subnormal numbers for zero.
float Flushed(uint32_t bits) {
  return std::bit_cast<float>((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits);
}

uint32_t AddPairOfProducts(uint32_t sum, uint32_t a, uint32_t b) {
  const float odd = Flushed(sum) + Flushed(a & 0xffff0000) * Flushed(b & 0xffff0000);
  const float both = odd + Flushed(a << 16) * Flushed(b << 16);
  return std::bit_cast<uint32_t>(Flushed(std::bit_cast<uint32_t>(both)));
}

uint16_t Rounded(uint32_t bits) {
  if (std::isnan(std::bit_cast<float>(bits))) return bits >> 16 | 0x40;
  bits = std::bit_cast<uint32_t>(Flushed(bits));
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The prefix that VEX and EVEX fold into two bits.
enum Prefix : uint8_t { kNone, k66, kF3, kF2 };

// VDPBF16PS, VCVTNEPS2BF16 and VCVTNE2PS2BF16.
bool ExecuteVector(Registers& r, const uint8_t* code) {
  const int prefix = code[2] & 3;
  const bool dot = code[4] == 0x52 && prefix == kF3;
  if (!dot && (code[4] != 0x72 || prefix < kF3)) return false;
  const int lanes = 4 << (code[3] >> 5 & 3);
  const bool broadcast = (code[3] & 0x10) != 0;
  const bool zeroing = (code[3] & 0x80) != 0;
  const bool two = !dot && prefix == kF2;
  const uint64_t mask = r.mask(code[3] & 7);
  const auto chosen = [&](int lane) { return (mask >> lane & 1) != 0; };
  const Operands o = Decode(r, code + 5, code[1], broadcast ? 4 : 4 * lanes);
  const int target = o.reg + ((code[1] & 0x10) != 0 ? 0 : 16);
  const Vector first = r.Read((~code[2] >> 3 & 15) + ((code[3] & 8) != 0 ? 0 : 16));
  Vector second = r.Read(o.rm + ((code[1] & 0x40) != 0 ? 0 : 16));
  for (int i = 0; o.memory && i < lanes; ++i) {
    if (chosen(i)) std::memcpy(&second[i], At<char>(o.base + o.index + (broadcast ? 0 : 4 * i)), 4);
  }
  const Vector before = r.Read(target);
  if (dot) {
    Vector sums{};
    for (int i = 0; i < lanes; ++i) {
      if (chosen(i) || !zeroing)
        sums[i] = chosen(i) ? AddPairOfProducts(before[i], first[i], second[i]) : before[i];
    }
    r.Write(target, sums);
    return true;
  }
  auto halves = std::bit_cast<std::array<uint16_t, 32>>(before);
  for (int i = 0; i < 32; ++i) {
    const bool inside = i < (two ? 2 * lanes : lanes);
    if (!inside || zeroing) halves[i] = 0;
    if (inside && chosen(i)) halves[i] = Rounded(i < lanes ? second[i] : first[i - lanes]);
  }
  r.Write(target, std::bit_cast<Vector>(halves));
  return true;
}

struct TileShapes {
  uint8_t palette, first_row;
  std::array<uint8_t, 14> reserved;
  std::array<uint16_t, 16> bytes;
  std::array<uint8_t, 16> rows;
};

struct Tiles {
  TileShapes shapes;
  std::array<std::array<Vector, 16>, 8> data;
};

[[gnu::tls_model("initial-exec")]] thread_local Tiles tiles;

// TDPBF16PS.
bool MultiplyTiles(int c, int a, int b) {
  const TileShapes& s = tiles.shapes;
  if (s.rows[c] != s.rows[a] || s.bytes[c] != s.bytes[b] || s.bytes[a] != 4 * s.rows[b])
    return false;
  for (int i = 0; i < s.rows[c]; ++i) {
    for (int k = 0; k < s.rows[b]; ++k) {
      for (int j = 0; j < s.bytes[c] / 4; ++j) {
        uint32_t& sum = tiles.data[c][i][j];
        sum = AddPairOfProducts(sum, tiles.data[a][i][k], tiles.data[b][k][j]);
      }
    }
  }
  return true;
}

bool ExecuteTile(Registers& r, const uint8_t* code) {
  const int prefix = code[2] & 3;
  const int opcode = code[3];
  const Operands o = Decode(r, code + 4, code[1], 1);
  if (opcode == 0x49 && prefix == kNone) {  // LDTILECFG and TILERELEASE
    tiles = {};
    if (o.memory) std::memcpy(&tiles.shapes, At<char>(o.base + o.index), sizeof tiles.shapes);
    return true;
  }
  if (opcode == 0x49 && prefix == k66) {  // STTILECFG
    std::memcpy(At<char>(o.base + o.index), &tiles.shapes, sizeof tiles.shapes);
    return true;
  }
  if (tiles.shapes.palette == 0 || o.reg >= 8 || tiles.shapes.rows[o.reg] == 0) return false;
  if (opcode == 0x5c && prefix == kF3) return MultiplyTiles(o.reg, o.rm & 7, ~code[2] >> 3 & 7);
  auto& tile = tiles.data[o.reg];
  if (opcode == 0x49 && prefix == kF2) {  // TILEZERO
    tile = {};
    return true;
  }
  if (opcode != 0x4b) return false;
  for (int i = 0; i < tiles.shapes.rows[o.reg]; ++i) {  // TILESTORED and TILELOADD
    void* memory = At<void>(o.base + i * o.index);
    void* row = tile[i].data();
    std::memcpy(prefix == kF3 ? memory : row, prefix == kF3 ? row : memory,
                tiles.shapes.bytes[o.reg]);
  }
  return true;
}

void Execute(int signal, siginfo_t*, void* context) {
  Registers r(static_cast<ucontext_t*>(context)->uc_mcontext);
  // A run of such instructions takes one signal.
  for (bool first = true;; first = false) {
    const greg_t address = r.next_instruction();
    const auto* code = At<const uint8_t>(address);
    if (code[0] == 0x62 && (code[1] & 7) == 2 && ExecuteVector(r, code)) continue;
    if (kAmx && code[0] == 0xc4 && (code[1] & 31) == 2 && ExecuteTile(r, code)) continue;
    r.next_instruction() = address;
    if (first) std::signal(signal, SIG_DFL);
    return;
  }
}

[[gnu::constructor]] void Install() {
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = AnswerCpuid;
  sigaction(SIGSEGV, &action, nullptr);
  action.sa_sigaction = Execute;
  sigaction(SIGILL, &action, nullptr);
  if (!AllowCpuid(false)) {
    std::fputs("cannot emulate bfloat16: this processor or kernel has no cpuid_fault\n", stderr);
    std::_Exit(2);
  }
}

}  // namespace

// oneDNN asks Linux whether the process may use AMX's registers.
extern "C" long syscall(long number, ...) noexcept {
  Arguments arguments;
  va_list list;
  va_start(list, number);
  for (long& argument : arguments) argument = va_arg(list, long);
  va_end(list);
  constexpr long kGetPermission = 0x1022;
  const long result = SystemCall(number, arguments);
  if (kAmx && number == SYS_arch_prctl && arguments[0] == kGetPermission) {
    *At<uint64_t>(arguments[1]) |= 3 << 17;
    return 0;
  }
  if (result >= 0 || result < -4095) return result;
  errno = static_cast<int>(-result);
  return -1;
}
