// Hints for AMD's compiler. None of it changes a result, and the other targets do without it.
//
//   LS_MARK(name, number)   labels its basic block in the assembly, for tests. The cost model skips "rare" ones
//   LS_ROOM_FOR(waves)      after LS_KERNEL: use few enough registers for that many waves on a SIMD
//   keep_order()            no instruction moves across this, so the loads above it are all in flight together
//   here(value), here_uniform(value)   the value, made by this point. Nothing computed from it leaves the loop
//   apart(four)             four floats as single values, so that sums into them stay in place and can issue in pairs
//   forget(value)           it may have any bits from here on, so its register was free until now
//   arrive(value)           wait here for the load of that value
//   request_uniform(values...)   their scalar loads are all in flight together, and waited for here
//   fresh_lane()            lane_id, likewise: a few instructions in the loop, in place of registers held across it
//   load_uniform(pointer)   a scalar load, of memory that the kernel never writes
//   lds_barrier()           a barrier that orders only LDS, and so does not wait for global loads. Waves may come to
//                           it from different loops
#pragma once
#include "primitives.h"

#ifdef __GFX12__
#define LS_MARK(name, number) asm volatile("; mark " name " %0" ::"n"(number))
#define LS_ROOM_FOR(waves) __attribute__((amdgpu_waves_per_eu(waves)))

LS_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

template <class T>
LS_DEVICE T here(T value) {
  asm volatile("" : "+v"(value));
  return value;
}

LS_DEVICE Floats4 apart(Floats4 four) {
  float a = four[0], b = four[1], c = four[2], d = four[3];
  asm volatile("" : "+v"(a), "+v"(b), "+v"(c), "+v"(d));
  return Floats4{a, b, c, d};
}

LS_DEVICE int here_uniform(int value) {
  asm volatile("" : "+s"(value));
  return value;
}

template <class T>
LS_DEVICE void forget(T& value) {
  asm volatile("" : "=v"(value));
}

template <class T>
LS_DEVICE void arrive(T value) {
  asm volatile("" ::"v"(value));
}

template <class T>
LS_DEVICE void arrive_uniform(T value) {
  asm volatile("" ::"s"(value));
}

template <class... T>
LS_DEVICE void request_uniform(T... values) {
  keep_order();
  (arrive_uniform(values), ...);
}

template <class T>
LS_DEVICE T load_uniform(const T* pointer) {
  return *(const __attribute__((address_space(4))) T*)u64(pointer);
}
#else
#define LS_MARK(name, number) void()
#define LS_ROOM_FOR(waves)

LS_DEVICE void keep_order() {}

template <class T>
LS_DEVICE T here(T value) {
  return value;
}

LS_DEVICE Floats4 apart(Floats4 four) { return four; }

template <class T>
LS_DEVICE void forget(T&) {}

template <class T>
LS_DEVICE void arrive(T) {}

template <class... T>
LS_DEVICE void request_uniform(T...) {}

LS_DEVICE int here_uniform(int value) { return value; }

template <class T>
LS_DEVICE T load_uniform(const T* pointer) {
  return *pointer;
}
#endif

LS_DEVICE int fresh_lane() { return here(thread_id()) & 31; }

#if defined(__GFX12__) && !defined(LS_SAFE)
LS_DEVICE void lds_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}
#else
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
LS_DEVICE void lds_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }  // __syncthreads needs one place for all
#else
#define lds_barrier barrier  // a macro, so that the emulator's faults name the caller's line
#endif
#undef LS_ROOM_FOR
#define LS_ROOM_FOR(waves)
#endif

// On AMD's cards a call to a portable product would spill a kernel's sums to scratch memory, so these are inlined.
#if defined(__GFX12__) && defined(LS_SAFE)
#define inlined_wmma portable::multiply_tiles<4, float>
#define inlined_wmma_i8 portable::multiply_byte_tiles
#else
#define inlined_wmma wmma_f16
#define inlined_wmma_i8 wmma_i8
#endif
