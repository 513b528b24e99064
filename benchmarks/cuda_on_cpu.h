// Enough of CUDA to run TVM's generated kernels on a CPU. Each thread of a block is a fibre. A warp runs on to the
// next barrier before another starts, so a missing barrier gives a wrong result.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __shared__ static
#define __CUDACC_VER_MAJOR__ 12
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define __expf expf
using std::max, std::min;

using half = _Float16;
using __half = half;
struct __half2 { half x, y; };
using half2 = __half2;
inline half __float2half_rn(float x) { return x; }
inline bool __hgt(half a, half b) { return a > b; }
inline bool __hlt(half a, half b) { return a < b; }
inline half2 make_half2(half x, half y) { return {x, y}; }
struct nv_bfloat16 {
  uint16_t bits;
  nv_bfloat16() = default;
  nv_bfloat16(float x) {  // to the nearest, and a tie to the even one
    uint32_t wide;
    memcpy(&wide, &x, 4);
    bits = x != x ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float x;
    return memcpy(&x, &wide, 4), x;
  }
};
struct alignas(4) nv_bfloat162 {
  nv_bfloat16 x, y;
  nv_bfloat162() = default;
  nv_bfloat162(nv_bfloat16 x, nv_bfloat16 y) : x(x), y(y) {}
};
inline nv_bfloat16 __float2bfloat16(float x) { return x; }
inline nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline float __bfloat162float(nv_bfloat16 x) { return x; }
inline bool __hgt(nv_bfloat16 a, nv_bfloat16 b) { return a > b; }
inline bool __hlt(nv_bfloat16 a, nv_bfloat16 b) { return a < b; }
#define VECTORS(name, type)                                             \
  struct alignas(8) name##2 { type x, y; };                             \
  struct alignas(16) name##4 { type x, y, z, w; };                      \
  inline name##2 make_##name##2(type x, type y) { return {x, y}; }      \
  inline name##4 make_##name##4(type x, type y, type z, type w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(ushort, unsigned short)
struct uint1 { unsigned x; };
inline uint1 make_uint1(unsigned x) { return {x}; }

struct dim3 { int x, y, z; };
inline dim3 threadIdx, blockIdx;

namespace fibres {
constexpr int WARP = 32, STACK = 1 << 17;
enum State { READY, AT_BARRIER, DONE };
struct Fibre { ucontext_t context; State state; double slot; char* stack; };
inline Fibre all[1024];
inline ucontext_t scheduler;
inline int current;
inline std::function<void()> kernel;

inline void pause(State state) {
  all[current].state = state;
  swapcontext(&all[current].context, &scheduler);
}

inline void run_block(dim3 threads) {
  int count = threads.x * threads.y * threads.z;
  for (Fibre* each = all; each < all + count; ++each) {
    each->stack = each->stack ? each->stack : new char[STACK];
    getcontext(&each->context);
    each->context.uc_stack = {each->stack, 0, STACK};
    each->state = READY;
    makecontext(&each->context, [] { kernel(), pause(DONE); }, 0);
  }
  auto with = [](State state, int from, int to) {
    return std::count_if(all + from, all + to, [&](Fibre& each) { return each.state == state; });
  };
  while (with(DONE, 0, count) < count) {
    for (int first = 0; first < count; first += WARP)
      for (int last = min(first + WARP, count); with(READY, first, last);)
        for (current = first; current < last; ++current) {
          threadIdx = {current % threads.x, current / threads.x % threads.y, current / threads.x / threads.y};
          if (all[current].state == READY) swapcontext(&scheduler, &all[current].context);
        }
    if (with(AT_BARRIER, 0, count) && with(DONE, 0, count)) fputs("only some threads met a barrier\n", stderr), exit(1);
    for (int each = 0; each < count; ++each) all[each].state = all[each].state == DONE ? DONE : READY;
  }
}

template <class T> T from_lane(T value, int lane) {
  all[current].slot = value;
  pause(READY);
  T found = all[current / WARP * WARP + lane].slot;
  pause(READY);
  return found;
}
}  // namespace fibres

inline void launch(dim3 blocks, dim3 threads, std::function<void()> kernel) {
  fibres::kernel = kernel;
  for (int each = 0; each < blocks.x * blocks.y * blocks.z; ++each) {
    blockIdx = {each % blocks.x, each / blocks.x % blocks.y, each / blocks.x / blocks.y};
    fibres::run_block(threads);
  }
}
inline void __syncthreads() { fibres::pause(fibres::AT_BARRIER); }
inline unsigned __activemask() { return ~0u; }
template <class T> T __shfl_sync(unsigned, T value, int lane, int width) {
  return fibres::from_lane(value, fibres::current % fibres::WARP / width * width + lane % width);
}
template <class T> T __shfl_down_sync(unsigned, T value, int offset, int width) {
  int lane = fibres::current % fibres::WARP;
  return fibres::from_lane(value, lane % width + offset < width ? lane + offset : lane);
}

// A warp's first thread holds the whole of each fragment.
namespace nvcuda::wmma {
struct matrix_a; struct matrix_b; struct accumulator; struct row_major;
enum Layout { mem_row_major };
template <class Use, int M, int N, int K, class T, class Order = void> struct fragment { using Type = T; float at[16][16]; };
#define EACH_ELEMENT if (fibres::current % fibres::WARP == 0) for (int i = 0; i < 16; ++i) for (int j = 0; j < 16; ++j)

template <class T> void require_aligned(const T* start, int stride) {
  if (uintptr_t(start) % 32 || stride * sizeof(T) % 16) fputs("a fragment is misaligned\n", stderr), exit(1);
}
template <class F> void fill_fragment(F& f, float value) { EACH_ELEMENT f.at[i][j] = value; }
template <class F> void load_matrix_sync(F& f, const typename F::Type* start, int stride) {
  require_aligned(start, stride);
  EACH_ELEMENT f.at[i][j] = start[i * stride + j];
}
template <class F> void store_matrix_sync(typename F::Type* start, F& f, int stride, Layout) {
  require_aligned(start, stride);
  EACH_ELEMENT start[i * stride + j] = f.at[i][j];
}
template <class C, class A, class B> void mma_sync(C& result, A& a, B& b, C& sums) {
  EACH_ELEMENT {
    float sum = sums.at[i][j];
    for (int k = 0; k < 16; ++k) sum += a.at[i][k] * b.at[k][j];
    result.at[i][j] = typename C::Type(sum);
  }
}
}  // namespace nvcuda::wmma

// A tensor is a file. One that has none yet starts as NaN.
struct Tensor {
  void* data;
  Tensor(int number, size_t bytes) : bytes(bytes) {
    snprintf(name, sizeof name, "%d.bin", number);
    if (posix_memalign(&data, 256, bytes)) abort();
    memset(data, 0xFF, bytes);
    if (FILE* file = fopen(name, "rb")) fread(data, 1, bytes, file), fclose(file);
  }
  void save() {
    FILE* file = fopen(name, "wb");
    fwrite(data, 1, bytes, file), fclose(file);
  }
  template <class T> operator T*() { return static_cast<T*>(data); }
  size_t bytes;
  char name[24];
};
