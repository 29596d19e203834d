// The one translation unit of the GPU kernels.
#include "primitives.h"
#include "probe.h"
