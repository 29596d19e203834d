// What a kernel and the emulator's scheduler share. One lane runs at a time, each on its own stack.
//
// At an operation that spans the wave, a lane posts its operands and hands over to the next lane. The last one hands
// over to the scheduler, which checks that all 32 came to the same place, computes the results and starts them again.
#pragma once
#include <stddef.h>
#include <stdint.h>
#ifndef __x86_64__
#include <ucontext.h>
#endif

#define EMULATOR_EXPORT __attribute__((visibility("default")))

namespace emulator {

constexpr int kLanes = 32;

enum Meeting : uint32_t { kEnd, kBarrier, kWaveBarrier, kWord, kBallot, kWords, kWmmaF16, kWmmaI8 };

struct alignas(64) Lane {
#ifdef __x86_64__
  void *resume, *stack, *frame;
#else
  ucontext_t context;
#endif
  Lane* next;
  int thread;
  uint32_t place;  // source line << 8 | Meeting
  int uniforms;    // calls of uniform() since the last meeting
};

struct Machine {
  Lane* lane;
  int group[3];
  int groups_x;
  uint64_t group_serial;
  alignas(64) uint32_t posted_word[kLanes];
  uint32_t posted_a[kLanes][4];
  uint32_t posted_b[kLanes][4];
  uint32_t word[kLanes];
  uint32_t words[kLanes][4];
  float float_products[kLanes][8];
  int32_t int_products[kLanes][8];
  uint32_t votes;
  uint64_t streamed_bytes;  // by load_streaming, in this launch
};

extern EMULATOR_EXPORT Machine machine;

// Ends the launch with an error.
[[noreturn]] EMULATOR_EXPORT void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));
EMULATOR_EXPORT void check_uniform(uint32_t value, int line);
EMULATOR_EXPORT uint64_t nanoseconds();

// A lane waits for another card. It may be ended here, and its whole launch run again later, so a kernel that pauses
// must do no harm by starting over.
EMULATOR_EXPORT void pause();
// Sixteen bytes, which may be late or damaged if they go to another card.
EMULATOR_EXPORT void store_shared(void* address, const void* words);

// Inlined, so that the compiler saves only the live registers and the processor predicts the jump.
__attribute__((always_inline)) inline void hand_over(Lane* from, Lane* to) {
  machine.lane = to;
#ifdef __x86_64__
  asm volatile(
      "lea 1f(%%rip), %%rax; mov %%rax, (%0); mov %%rsp, 8(%0); mov %%rbp, 16(%0);"
      "mov 8(%1), %%rsp; mov 16(%1), %%rbp; jmp *(%1); 1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
        "memory", "cc");
#else
  swapcontext(&from->context, &to->context);
#endif
}

__attribute__((always_inline)) inline void meet(Meeting meeting, int line) {
  Lane* lane = machine.lane;
  lane->place = line << 8 | meeting;
  hand_over(lane, lane->next);
}

// One LS_SHARED variable. It ends at a guard page, and is poisoned when a workgroup first comes to it.
struct EMULATOR_EXPORT Lds {
  Lds(size_t bytes, const char* name);
  void enter() {
    if (group_serial != machine.group_serial) begin_group();
  }
  void begin_group();

  size_t bytes;
  const char* name;
  void* data;
  uint64_t group_serial = 0;
};

struct Kernel {
  void (*call)(const void* arguments);
  size_t argument_bytes;
  int most_threads;
};

template <class Arguments>
Arguments arguments_of(void (*)(Arguments));

template <auto Function>
constexpr Kernel describe(int most_threads) {
  using Arguments = decltype(arguments_of(Function));
  return {[](const void* bytes) { Function(*static_cast<const Arguments*>(bytes)); }, sizeof(Arguments), most_threads};
}

}  // namespace emulator
