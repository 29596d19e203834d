// The entry points of libamdhip64 and libcuda that localspec uses. Work on a stream runs only when the host waits,
// and then the streams take turns at random.
//
// Settings come from the environment, and are read when they matter:
//   EMULATOR_CARDS           ARCHITECTURE:MIB[:integrated], separated by spaces. Those named sm_* are CUDA's
//   EMULATOR_SEED            for the order of workgroups, waves and lanes
//   EMULATOR_FAILING_KERNEL  a kernel whose launches are refused
//   EMULATOR_DEFECTS         KERNEL:EFFECT[:CONDITION], separated by spaces. See defects.cpp
//   EMULATOR_MISALIGNED      if set, device memory is aligned only to a page
//   EMULATOR_NO_GRAPHS       if set, no graph can be instantiated
//   EMULATOR_NO_PEERS        if set, no card can reach another's memory. With "hang" or "abort", trying does that
//   EMULATOR_STALLED_CARD    a card that moves only when nothing else can
//   EMULATOR_COUNTERS        a file that holds Counters, shared by all processes
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>

#include "internal.h"

using namespace emulator;

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kOutOfResources = 701,
};

struct Counters {
  int64_t allocations, device_bytes, pinned_bytes, handles, launches, graph_launches, waits, uploaded, downloaded;
  int64_t uploads, downloads, events;  // calls; uploaded and downloaded are bytes
  int64_t streamed;                    // the bytes that kernels have read with load_streaming
  int64_t owner;                       // the process that made the file
};

struct Card {
  std::string architecture;
  size_t bytes;
  bool integrated;
};

using Graph = std::shared_ptr<std::vector<Launch>>;

struct Stream {
  int card;
  bool cuda;
  std::deque<std::function<bool()>> queue;  // each tells whether it is done, or must wait for another stream
  uint64_t queued = 0, done = 0;
  Graph capture;
  std::string fault;    // as on a card, it ends all later work
  bool patient = true;  // a kernel that waits for another card gives way to it, and does not run out its own bound
};

struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
  double seconds = 0;
};

struct Function {
  std::string name;
  const Kernel* kernel;
  bool safe;
};

struct Module {
  void* library;
  bool safe;
  std::map<std::string, Function> functions;
};

std::mutex one_call_at_a_time;
std::set<Stream*> streams;
std::string last_detail;
Counters private_counters, *counters = &private_counters;
thread_local int current_card = 0;

// What another process holds is not counted, as it would be freed when that is killed.
Counters* held() { return counters->owner == getpid() ? counters : &private_counters; }

std::string setting(const char* name, const char* otherwise = "") { return getenv(name) ? getenv(name) : otherwise; }

int fail(Status status, const std::string& detail) {
  last_detail = detail;
  return status;
}

std::vector<Card> cards() {
  const std::string text = setting("EMULATOR_CARDS", "gfx1201:32624");
  std::vector<Card> found;
  char entry[64], architecture[32], kind[16];
  for (int at = 0, used; sscanf(text.c_str() + at, "%63s%n", entry, &used) == 1; at += used) {
    size_t mebibytes = 0;
    const int fields = sscanf(entry, "%31[^:]:%zu:%15s", architecture, &mebibytes, kind);
    found.push_back({architecture, mebibytes << 20, fields == 3});
  }
  return found;
}

bool is_cuda(int card) { return cards().at(card).architecture.starts_with("sm_"); }

// The places in cards() of those that one driver sees.
std::vector<int> visible(bool cuda) {
  std::vector<int> places;
  int place = 0;
  for (const Card& card : cards()) {
    if (card.architecture.starts_with("sm_") == cuda) places.push_back(place);
    place++;
  }
  return places;
}

int start(bool cuda) {
  static std::string mapped_path;
  if (const std::string path = setting("EMULATOR_COUNTERS"); path != mapped_path && !path.empty()) {
    const int file = open(path.c_str(), O_RDWR);
    void* shared = mmap(nullptr, sizeof(Counters), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared == MAP_FAILED) return fail(kInvalidValue, "EMULATOR_COUNTERS cannot be mapped");
    counters = static_cast<Counters*>(shared), mapped_path = path;
  }
  return visible(cuda).empty() ? fail(kNoDevice, "no device") : kSuccess;
}

int choose(bool cuda, size_t index) {
  if (index >= visible(cuda).size()) return fail(kInvalidDevice, "invalid device");
  current_card = visible(cuda)[index];
  return kSuccess;
}

template <class Handle>
int create(Handle** result, Handle value) {
  held()->handles++;
  *result = new Handle(std::move(value));
  return kSuccess;
}

template <class Handle>
int destroy(Handle* handle) {
  held()->handles--;
  delete handle;
  return kSuccess;
}

int enqueue_retried(Stream* stream, std::function<bool()> work) {
  if (stream->capture) return fail(kInvalidValue, "only launches may be captured");
  stream->queue.push_back(std::move(work));
  stream->queued++;
  return kSuccess;
}

int enqueue(Stream* stream, std::function<void()> work) {
  return enqueue_retried(stream, [=] { return work(), true; });
}

bool step(Stream* stream) {
  if (stream->queue.empty() || (stream->fault.empty() && !stream->queue.front()())) return false;
  stream->queue.pop_front();
  stream->done++;
  return true;
}

// Moves some stream on. When all are stuck, a waiting kernel is left to give up; failing that, a stalled card wakes.
bool take_turn() {
  static std::mt19937 random;
  const int stalled = atoi(setting("EMULATOR_STALLED_CARD", "-1").c_str());
  std::vector<Stream*> order(streams.begin(), streams.end());
  std::shuffle(order.begin(), order.end(), random);
  enum { kPatient, kImpatient, kWaking };
  for (const int phase : {kPatient, kImpatient, kWaking}) {
    for (Stream* stream : order) {
      stream->patient = phase != kImpatient;
      if ((stream->card == stalled) == (phase == kWaking) && (step(stream) | bus_has_moved())) return true;
    }
  }
  for (Stream* stream : order)
    if (stream->patient = false; step(stream)) return true;
  return false;
}

int wait_until(Stream* stream, uint64_t position) {
  counters->waits++;
  while (stream->done < position)
    if (!take_turn()) return fail(kNotReady, "the streams wait for each other for ever");
  const void* spoiled = spoiled_fringe();
  if (spoiled && stream->fault.empty()) stream->fault = "an overrun wrote to " + describe_address(spoiled);
  return stream->fault.empty() ? kSuccess : fail(kIllegalAddress, stream->fault);
}

// `graph_nodes` is 0 for a plain launch.
bool execute(Stream* stream, Launch launch, size_t graph_nodes) {
  const uint64_t seed = strtoull(setting("EMULATOR_SEED", "0").c_str(), nullptr, 10);
  stream->fault = begin_launch(stream->card, stream->cuda, launch, stream->patient);
  if (stream->fault.empty()) stream->fault = apply_defects(launch, graph_nodes);
  if (stream->fault.empty()) {
    stream->fault = run(launch, seed << 32 | stream->done);
    counters->streamed += machine.streamed_bytes;
  }
  return !gave_way();
}

int copy(Stream* stream, void* to, const void* from, size_t bytes, bool upload) {
  if (!owns(stream->card, upload ? to : from, bytes))
    return fail(kInvalidValue, "a copy overruns device memory at " + describe_address(upload ? to : from));
  if (!owns(kPinned, upload ? from : to, bytes)) return fail(kInvalidValue, "a copy's host memory is not pinned");
  (upload ? counters->uploaded : counters->downloaded) += bytes;
  (upload ? counters->uploads : counters->downloads)++;
  return enqueue(stream, [=] { memcpy(to, from, bytes); });
}

int allocate_on_card(void** result, size_t bytes, bool shared) {
  const bool fits = bytes <= cards().at(current_card).bytes - bytes_in_use(current_card);
  *result = fits ? allocate(current_card, bytes, getenv("EMULATOR_MISALIGNED")) : nullptr;
  if (!*result) return fail(kOutOfMemory, "out of memory");
  if (shared) mark_shared(*result);
  counters->allocations++, held()->device_bytes += bytes;
  return kSuccess;
}

// The builder compiles the kernels' source for the host, unless it has done so before, and prints the path.
std::string host_kernels(const std::string& variant) {
  static std::map<std::string, std::string> built;
  std::string& path = built[variant + setting("EMULATOR_SOURCE")];
  if (!path.empty()) return path;
  char line[4096] = "";
  if (FILE* builder = popen((EMULATOR_BUILDER " " + variant).c_str(), "r")) {
    if (fgets(line, sizeof line, builder)) path.assign(line, strcspn(line, "\n"));
    pclose(builder);
  }
  return path;
}

}  // namespace

uint64_t emulator::nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}

// Defines an entry point, and gives it CUDA's name too where the two drivers agree.
#define ENTRY(name, parameters, ...)                \
  extern "C" EMULATOR_EXPORT int name parameters {  \
    const std::lock_guard lock(one_call_at_a_time); \
    __VA_ARGS__                                     \
  }
#define BOTH(name, cuda_name, parameters, ...) \
  ENTRY(name, parameters, __VA_ARGS__)         \
  extern "C" EMULATOR_EXPORT int cuda_name parameters __attribute__((alias(#name)));

// ---- Cards ----

extern "C" EMULATOR_EXPORT const char* hipGetErrorString(int) { return last_detail.c_str(); }
ENTRY(hipInit, (unsigned), { return start(false); })
ENTRY(hipRuntimeGetVersion, (int* version), { return *version = 70100000, kSuccess; })
ENTRY(hipGetDeviceCount, (int* count), { return *count = visible(false).size(), kSuccess; })
ENTRY(hipSetDevice, (int index), { return choose(false, index); })
ENTRY(hipSetDeviceFlags, (unsigned), { return kSuccess; })

BOTH(hipDeviceGetPCIBusId, cuDeviceGetPCIBusId, (char* text, int size, int index),
     { return snprintf(text, size, "0000:%02X:00.0", 0x0A + index), kSuccess; })

ENTRY(hipGetDevicePropertiesR0600, (char* properties, int index), {
  const Card card = cards().at(visible(false).at(index));
  const int wave_size = 32, workgroup_processors = 32, integrated = card.integrated;
  memset(properties, 0, 1472);
  snprintf(properties, 256, "Emulated %s", card.architecture.c_str());
  memcpy(properties + 288, &card.bytes, 8);
  memcpy(properties + 308, &wave_size, 4);
  memcpy(properties + 388, &workgroup_processors, 4);
  memcpy(properties + 396, &integrated, 4);
  snprintf(properties + 1160, 256, "%s", card.architecture.c_str());
  return kSuccess;
})

ENTRY(cuGetErrorString, (int, const char** text), { return *text = last_detail.c_str(), kSuccess; })
ENTRY(cuInit, (unsigned), { return start(true); })
ENTRY(cuDriverGetVersion, (int* version), { return *version = 13000, kSuccess; })
ENTRY(cuDeviceGetCount, (int* count), { return *count = visible(true).size(), kSuccess; })
ENTRY(cuDeviceGet, (int* device, int index), { return *device = index, kSuccess; })
ENTRY(cuDevicePrimaryCtxSetFlags_v2, (int, unsigned), { return kSuccess; })
ENTRY(cuDevicePrimaryCtxRetain, (size_t* context, int device), { return *context = device + 1, kSuccess; })
ENTRY(cuCtxSetCurrent, (size_t context), { return choose(true, context - 1); })
ENTRY(cuDeviceGetName, (char* name, int size, int), { return snprintf(name, size, "Emulated CUDA card"), kSuccess; })
ENTRY(cuDeviceTotalMem_v2, (size_t* bytes, int device), {
  *bytes = cards().at(visible(true).at(device)).bytes;
  return kSuccess;
})

ENTRY(cuDeviceGetAttribute, (int* value, int attribute, int device), {
  const Card card = cards().at(visible(true).at(device));
  const int capability = atoi(card.architecture.c_str() + strlen("sm_"));
  const std::map<int, int> attributes = {
      {16, 132}, {18, card.integrated}, {75, capability / 10}, {76, capability % 10}};
  if (!attributes.contains(attribute)) return fail(kInvalidValue, "unknown attribute");
  return *value = attributes.at(attribute), kSuccess;
})

// ---- Memory ----

BOTH(hipMemGetInfo, cuMemGetInfo_v2, (size_t* free, size_t* total), {
  *total = cards().at(current_card).bytes;
  *free = *total - bytes_in_use(current_card);
  return kSuccess;
})

ENTRY(hipMalloc, (void** result, size_t bytes), { return allocate_on_card(result, bytes, false); })
ENTRY(hipExtMallocWithFlags, (void** result, size_t bytes, unsigned flags),
      { return allocate_on_card(result, bytes, flags); })
ENTRY(cuMemAlloc_v2, (void** result, size_t bytes), { return allocate_on_card(result, bytes, true); })

BOTH(hipDeviceCanAccessPeer, cuDeviceCanAccessPeer, (int* possible, int, int), {
  while (setting("EMULATOR_NO_PEERS") == "hang") sleep(1);
  if (setting("EMULATOR_NO_PEERS") == "abort") abort();
  return *possible = !getenv("EMULATOR_NO_PEERS"), kSuccess;
})
ENTRY(hipDeviceEnablePeerAccess, (int peer, unsigned),
      { return allow_access(current_card, visible(false).at(peer)), kSuccess; })
ENTRY(cuCtxEnablePeerAccess, (size_t context, unsigned),
      { return allow_access(current_card, visible(true).at(context - 1)), kSuccess; })

BOTH(hipFree, cuMemFree_v2, (void* start), {
  const size_t bytes = release(current_card, start);
  held()->device_bytes -= bytes;
  return bytes ? kSuccess : fail(kInvalidValue, "not a block of this card's");
})

BOTH(hipHostMalloc, cuMemHostAlloc, (void** result, size_t bytes, unsigned), {
  const size_t host_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  *result = bytes < host_bytes ? allocate(kPinned, bytes, false) : nullptr;
  if (!*result) return fail(kOutOfMemory, "out of memory");
  mark_pinned(*result, is_cuda(current_card));
  counters->allocations++, held()->pinned_bytes += bytes;
  return kSuccess;
})

BOTH(hipHostFree, cuMemFreeHost, (void* start), {
  const size_t bytes = release(kPinned, start);
  held()->pinned_bytes -= bytes;
  return bytes ? kSuccess : fail(kInvalidValue, "not a pinned block");
})

BOTH(hipHostGetDevicePointer, cuMemHostGetDevicePointer_v2, (void** result, void* host, unsigned),
     { return owns(kPinned, host, 1) ? (*result = host, kSuccess) : fail(kInvalidValue, "not pinned"); })

BOTH(hipMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2, (void* to, void* from, size_t bytes, Stream* stream),
     { return copy(stream, to, from, bytes, true); })
BOTH(hipMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2, (void* to, void* from, size_t bytes, Stream* stream),
     { return copy(stream, to, from, bytes, false); })

BOTH(hipMemsetD8Async, cuMemsetD8Async, (void* start, unsigned char value, size_t bytes, Stream* stream), {
  if (!owns(stream->card, start, bytes)) return fail(kInvalidValue, "a fill overruns at " + describe_address(start));
  return enqueue(stream, [=] { memset(start, value, bytes); });
})

// Makes part of a block fault, such as the gap between two buffers of a pool.
ENTRY(emulator_forbid, (char* start, size_t bytes), { return forbid(start, bytes) ? kSuccess : kInvalidValue; })

// ---- Streams and events ----

BOTH(hipStreamCreateWithFlags, cuStreamCreate, (Stream * *result, unsigned), {
  create(result, {current_card, is_cuda(current_card)});
  return streams.insert(*result), kSuccess;
})
BOTH(hipStreamDestroy, cuStreamDestroy_v2, (Stream * stream), { return streams.erase(stream), destroy(stream); })
BOTH(hipStreamSynchronize, cuStreamSynchronize, (Stream * stream), { return wait_until(stream, stream->queued); })
BOTH(hipEventCreateWithFlags, cuEventCreate, (Event * *result, unsigned), { return create(result, {}); })
BOTH(hipEventDestroy, cuEventDestroy_v2, (Event * event), { return destroy(event); })

BOTH(hipEventRecord, cuEventRecord, (Event * event, Stream* stream), {
  *event = {stream, stream->queued + 1};
  counters->events++;
  return enqueue(stream, [=] { event->seconds = nanoseconds() * 1e-9; });
})

BOTH(hipStreamWaitEvent, cuStreamWaitEvent, (Stream * stream, Event* event, unsigned), {
  if (streams.contains(event->stream) && event->stream->cuda != stream->cuda)
    return fail(kInvalidValue, "the event is another vendor's");
  return enqueue_retried(stream, [=, then = *event] {
    if (!streams.contains(then.stream)) return true;
    stream->fault = then.stream->fault;
    return then.stream->done >= then.position;
  });
})

BOTH(hipEventSynchronize, cuEventSynchronize, (Event * event),
     { return event->stream ? wait_until(event->stream, event->position) : kSuccess; })

BOTH(hipEventElapsedTime, cuEventElapsedTime, (float* milliseconds, Event* first, Event* second), {
  for (const Event* event : {first, second})
    if (!event->stream || event->stream->done < event->position) return fail(kNotReady, "the event has not happened");
  return *milliseconds = (second->seconds - first->seconds) * 1e3, kSuccess;
})

// ---- Kernels and graphs ----

BOTH(hipModuleLoad, cuModuleLoad, (Module * *result, const char* path), {
  const bool safe = strstr(strrchr(path, '/'), "safe");
  const std::string library = host_kernels(safe ? "safe" : "fast");
  if (library.empty()) return fail(kInvalidImage, "the kernels do not compile for the emulator");
  void* loaded = dlopen(library.c_str(), RTLD_NOW);
  return loaded ? create(result, {loaded, safe}) : fail(kInvalidImage, dlerror());
})

BOTH(hipModuleUnload, cuModuleUnload, (Module * module), { return destroy(module); })

BOTH(hipModuleGetFunction, cuModuleGetFunction, (Function * *result, Module* module, const char* name), {
  const void* kernel = dlsym(module->library, (std::string("emulator_kernel_") + name).c_str());
  if (!kernel) return fail(kNotFound, "named symbol not found");
  const Function function{name, static_cast<const Kernel*>(kernel), module->safe};
  return *result = &module->functions.emplace(name, function).first->second, kSuccess;
})

BOTH(hipModuleLaunchKernel, cuLaunchKernel,
     (Function * function, unsigned x, unsigned y, unsigned z, int threads, int threads_y, int threads_z,
      unsigned dynamic_lds, Stream* stream, void** parameters, void** options),
     {
       const Kernel* kernel = function->kernel;
       const size_t end_mark = is_cuda(stream->card) ? 0 : 3;
       if (parameters || size_t(options[0]) != 1 || size_t(options[2]) != 2 || size_t(options[4]) != end_mark)
         return fail(kInvalidValue, "malformed options");
       const char* arguments = static_cast<char*>(options[1]);
       const size_t bytes = *static_cast<size_t*>(options[3]);
       if (bytes != kernel->argument_bytes)
         return fail(kInvalidValue, "it takes " + std::to_string(kernel->argument_bytes) + " bytes of arguments");
       if (threads > kernel->most_threads || threads_y != 1 || threads_z != 1 || dynamic_lds)
         return fail(kInvalidValue, "it takes at most " + std::to_string(kernel->most_threads) + " threads");
       if (function->name == setting("EMULATOR_FAILING_KERNEL"))
         return fail(kOutOfResources, "too many resources requested for launch");
       Launch launch{
           kernel,        function->name.c_str(), {x, y, z}, uint32_t(threads), {arguments, arguments + bytes},
           function->safe};
       if (stream->capture) return stream->capture->push_back(launch), kSuccess;
       counters->launches++;
       return enqueue_retried(stream, [=] { return execute(stream, launch, 0); });
     })

BOTH(hipStreamBeginCapture, cuStreamBeginCapture_v2, (Stream * stream, int), {
  if (stream->capture) return fail(kInvalidValue, "a capture is under way");
  return stream->capture = std::make_shared<std::vector<Launch>>(), kSuccess;
})

BOTH(hipStreamEndCapture, cuStreamEndCapture, (Stream * stream, Graph** result),
     { return create(result, std::move(stream->capture)); })
BOTH(hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, (Graph * *result, Graph* graph, uint64_t),
     { return getenv("EMULATOR_NO_GRAPHS") ? fail(kInvalidValue, "no graphs") : create(result, *graph); })
BOTH(hipGraphDestroy, cuGraphDestroy, (Graph * graph), { return destroy(graph); })
BOTH(hipGraphExecDestroy, cuGraphExecDestroy, (Graph * graph), { return destroy(graph); })

BOTH(hipGraphLaunch, cuGraphLaunch, (Graph * graph, Stream* stream), {
  counters->graph_launches++, counters->launches += (*graph)->size();
  for (size_t i = 0; i < (*graph)->size(); i++)
    enqueue_retried(stream, [=, held = *graph] { return execute(stream, (*held)[i], held->size()); });
  return kSuccess;
})
