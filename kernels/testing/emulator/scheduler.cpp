// Runs a launch. A wave runs all the way to its next barrier before another starts, which is as far apart as waves
// can drift on a card, so a missing barrier shows as stale or poisoned values.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "internal.h"

namespace emulator {

Machine machine;

namespace {

constexpr int kMostThreads = 1024, kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL}, kTrackedUniforms = 32;
constexpr size_t kStackBytes = 128 << 10, kMostLds = 64 << 10, kLdsFringe = 64;
constexpr const char* kMeetings[] = {"the end", "barrier", "wave_barrier", "a lane read",
                                     "ballot",  "wmma",    "wmma_f16",     "wmma_i8"};

Lane scheduler, lanes[kMostThreads];
char* stacks[kMostThreads];
const Launch* current;
pthread_t running_thread;
std::vector<Lds*> group_lds;
struct sigaction previous_actions[NSIG];
sigjmp_buf on_fault;
char fault_text[256];

struct {
  int line;
  uint32_t value;
} uniforms[kTrackedUniforms];
int uniform_count;

// SplitMix64.
struct Random {
  uint64_t state;
  uint32_t below(uint32_t limit) {
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits >> 32) * limit >> 32;
  }
  void fill_shuffled(uint32_t* order, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
      const uint32_t other = below(i + 1);
      order[i] = order[other];
      order[other] = i;
    }
  }
};

void on_signal(int signal, siginfo_t* details, void*) {
  if (!pthread_equal(pthread_self(), running_thread)) {
    sigaction(signal, &previous_actions[signal], nullptr);  // the instruction runs again, under the host's handler
    return;
  }
  if (signal == SIGFPE) fault("an integer division by zero");
  if (signal == SIGILL) fault("a trap");
  if (details->si_code == SI_KERNEL) fault("a misaligned vector, or a poisoned pointer");
  for (const Lds* lds : group_lds) {
    const ptrdiff_t offset = static_cast<char*>(details->si_addr) - static_cast<char*>(lds->data);
    if (offset > -(1 << 20) && offset < 1 << 20)
      fault("an overrun of the LDS array %s, at byte %td of %zu", lds->name, offset, lds->bytes);
  }
  fault("an overrun at %s", describe_address(details->si_addr).c_str());
}

// While this lives, a bad access by a lane ends the launch and not the process.
struct FaultHandlers {
  stack_t previous_stack;

  FaultHandlers() {
    static char memory[256 << 10];
    const stack_t stack = {memory, 0, sizeof memory};
    sigaltstack(&stack, &previous_stack);
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    running_thread = pthread_self();
    for (int signal : kSignals) sigaction(signal, &action, &previous_actions[signal]);
  }
  ~FaultHandlers() {
    for (int signal : kSignals) sigaction(signal, &previous_actions[signal], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }
};

void lane_main() {
  current->kernel->call(current->arguments.data());
  meet(kEnd, 0);
}

void start_lane(int thread) {
  if (!stacks[thread]) stacks[thread] = map_guarded(kStackBytes, 1 << 16, thread % 64 * sysconf(_SC_PAGESIZE));
  Lane& lane = lanes[thread];
  lane.thread = thread;
#ifdef __x86_64__
  // Staggered, or the tops of all stacks would compete for the same lines of the cache.
  lane.stack = stacks[thread] + kStackBytes - thread % kLanes * 320 - sizeof(void*);
  lane.resume = reinterpret_cast<void*>(lane_main);
#else
  getcontext(&lane.context);
  lane.context.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(&lane.context, lane_main, 0);
#endif
}

[[noreturn]] void divergence(const char* who, int first, uint32_t here, int second, uint32_t there) {
  fault("%s %d came to %s (line %u), but %s %d to %s (line %u)", who, first, kMeetings[here & 255], here >> 8, who,
        second, kMeetings[there & 255], there >> 8);
}

// Returns the place of the barrier that the wave has come to, or kEnd. Lanes run in the order of lane ^ flip.
uint32_t run_wave(Lane* wave, int flip) {
  for (int i = 0; i < kLanes; i++) wave[i ^ flip].next = i + 1 < kLanes ? &wave[(i + 1) ^ flip] : &scheduler;
  for (;;) {
    hand_over(&scheduler, &wave[flip]);
    const uint32_t place = wave[0].place;
    for (int i = 1; i < kLanes; i++)
      if (wave[i].place != place) divergence("thread", wave[0].thread, place, wave[i].thread, wave[i].place);
    if (uniform_count) {
      for (int i = 0; i < kLanes; i++) wave[i].uniforms = 0;
      uniform_count = 0;
    }
    switch (Meeting(place & 255)) {
      case kEnd:
      case kBarrier:
        return place;
      case kWaveBarrier:
        break;
      case kWord:
        memcpy(machine.word, machine.posted_word, sizeof machine.word);
        break;
      case kWords:
        memcpy(machine.words, machine.posted_a, sizeof machine.words);
        break;
      case kBallot:
        machine.votes = 0;
        for (int i = 0; i < kLanes; i++) machine.votes |= machine.posted_word[i] << i;
        break;
      case kWmmaF16:
        multiply_halves();
        break;
      case kWmmaI8:
        gemm_int8();
        break;
    }
  }
}

// As on a card, a barrier does not wait for waves that have ended.
void run_group(Random& random) {
  machine.group_serial++;
  group_lds.clear();
  for (uint32_t thread = 0; thread < current->threads; thread++) start_lane(thread);
  const uint32_t waves = current->threads / kLanes;
  for (uint32_t ended = 0; ended != (uint64_t(1) << waves) - 1;) {
    uint32_t order[kMostThreads / kLanes] = {}, barrier = kEnd, first_there = 0;
    random.fill_shuffled(order, waves);
    for (uint32_t i = 0; i < waves; i++) {
      const uint32_t wave = order[i];
      if (ended >> wave & 1) continue;
      const uint32_t place = run_wave(lanes + wave * kLanes, random.below(kLanes));
      if (place == kEnd) {
        ended |= 1u << wave;
      } else if (barrier == kEnd) {
        barrier = place, first_there = wave;
      } else if (place != barrier) {
        divergence("wave", first_there, barrier, wave, place);
      }
    }
  }
  for (const Lds* lds : group_lds) {
    const char* start = static_cast<char*>(lds->data);
    if (!is_poisoned(start - kLdsFringe, kLdsFringe) || !is_poisoned(start + lds->bytes, -lds->bytes % 16))
      fault("an overrun of the LDS array %s", lds->name);
  }
}

}  // namespace

void fault(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(fault_text, sizeof fault_text, format, values);
  va_end(values);
  siglongjmp(on_fault, 1);
}

// Lanes need not all call uniform(), so calls are matched by their order since the last meeting, and their line.
void check_uniform(uint32_t value, int line) {
  const int call = machine.lane->uniforms++;
  if (call >= kTrackedUniforms) return;
  if (call == uniform_count) uniforms[uniform_count++] = {line, value};
  if (uniforms[call].line == line && uniforms[call].value != value)
    fault("the value given to uniform() on line %d differs between lanes", line);
}

Lds::Lds(size_t bytes, const char* name) : bytes(bytes), name(name) {
  const size_t unit = 1 << 16, mapped = (bytes + 2 * kLdsFringe + unit - 1) / unit * unit;
  char* start = map_guarded(mapped, unit);
  poison(start, mapped);
  data = start + mapped - (bytes + 15) / 16 * 16;
}

void Lds::begin_group() {
  group_serial = machine.group_serial;
  poison(static_cast<char*>(data) - kLdsFringe, kLdsFringe + (bytes + 15) / 16 * 16);
  group_lds.push_back(this);
  size_t total = 0;
  for (const Lds* lds : group_lds) total += lds->bytes;
  if (total > kMostLds) fault("%zu bytes of LDS are more than a workgroup has", total);
}

std::string run(const Launch& launch, uint64_t seed) {
  const FaultHandlers handlers;
  Random random{seed};
  std::vector<uint32_t> order(launch.grid[0] * launch.grid[1] * launch.grid[2]);
  random.fill_shuffled(order.data(), order.size());
  current = &launch;
  machine.groups_x = launch.grid[0];
  machine.streamed_bytes = 0;
  if (sigsetjmp(on_fault, 0)) {
    for (Lane& lane : lanes) lane.uniforms = 0;
    uniform_count = 0;
    char text[512], thread[32] = "";
    if (machine.lane != &scheduler) snprintf(thread, sizeof thread, ", thread %d", machine.lane->thread);
    snprintf(text, sizeof text, "%s, workgroup (%d, %d, %d)%s: %s", current->name, machine.group[0], machine.group[1],
             machine.group[2], thread, fault_text);
    return text;
  }
  for (uint32_t group : order) {
    machine.group[0] = group % launch.grid[0];
    machine.group[1] = group / launch.grid[0] % launch.grid[1];
    machine.group[2] = group / launch.grid[0] / launch.grid[1];
    run_group(random);
  }
  return "";
}

}  // namespace emulator
