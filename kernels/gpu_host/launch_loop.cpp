// Queues a list of launches in one call from the host, without a graph. It links to no driver and no library.
#include <stddef.h>
#include <stdint.h>

extern "C" {

// hipModuleLaunchKernel and cuLaunchKernel both have this form.
typedef int (*ls_launcher)(void* function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z, uint32_t threads_x,
                           uint32_t threads_y, uint32_t threads_z, uint32_t dynamic_lds, void* stream,
                           void** parameters, void** extra);

typedef struct {
  void* function;
  uint32_t grid[3];
  uint32_t threads;
  void* arguments;
  size_t argument_bytes;
} ls_launch;

// Returns the first error, or 0. `queued` is set to the number of launches before that error.
// `end_mark` is what closes the list of options, which is all that differs between the two drivers.
__attribute__((visibility("default"))) int ls_launch_all(ls_launcher launcher, void* end_mark, void* stream,
                                                         ls_launch* launches, int32_t count, int32_t* queued) {
  void* const buffer_mark = reinterpret_cast<void*>(1);
  void* const size_mark = reinterpret_cast<void*>(2);
  for (*queued = 0; *queued < count; ++*queued) {
    ls_launch& launch = launches[*queued];
    void* options[] = {buffer_mark, launch.arguments, size_mark, &launch.argument_bytes, end_mark};
    const int error = launcher(launch.function, launch.grid[0], launch.grid[1], launch.grid[2], launch.threads, 1, 1, 0,
                               stream, nullptr, options);
    if (error) return error;
  }
  return 0;
}

typedef struct {
  int (*select)(uintptr_t card);
  ls_launcher launch;
  int (*record)(void* event, void* stream);
  int (*follow)(void* stream, void* event, uint32_t flags);
} ls_driver_calls;

typedef struct {
  uintptr_t card;
  void* stream;
  void* events[2];
  ls_launch* launches;
} ls_side;

// Queues the cards' launches in turns; after turn t, side s has queued ends[t * count + s] of them. If they `meet`, a
// turn starts only when every card has finished the turn before. Returns the first error, or 0.
__attribute__((visibility("default"))) int ls_launch_in_turns(const ls_driver_calls* calls, void* end_mark,
                                                              const ls_side* sides, int32_t count, const int32_t* ends,
                                                              int32_t turns, int32_t meet) {
  for (int32_t turn = 0; turn < turns; turn++, ends += count) {
    for (int32_t side = 0; side < count; side++) {
      const ls_side& own = sides[side];
      int32_t first = turn ? ends[side - count] : 0, queued;
      int error = calls->select(own.card);
      for (int32_t other = 0; other < count && meet && turn && !error; other++) {
        if (other != side) error = calls->follow(own.stream, sides[other].events[(turn - 1) % 2], 0);
      }
      if (!error)
        error = ls_launch_all(calls->launch, end_mark, own.stream, own.launches + first, ends[side] - first, &queued);
      if (!error && meet && turn + 1 < turns) error = calls->record(own.events[turn % 2], own.stream);
      if (error) return error;
    }
  }
  return 0;
}
}
