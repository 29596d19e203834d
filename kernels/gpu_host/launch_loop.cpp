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
}
