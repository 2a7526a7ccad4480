// Kernels for the runtime's tests, in the calling convention of plan.fbs.

#include <cstdint>
#include <cstring>

extern "C" {

// buffers: prediction, label, error. sizes: classes. Checks the label.
void residual(void* const* buffers, const int64_t* sizes, int64_t* faults, int64_t begin,
              int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    int64_t label = static_cast<const int64_t*>(buffers[1])[i];
    if (label < 0 || label >= sizes[0]) {
      faults[0] = 1;
      faults[1] = label;
      label = 0;
    }
    static_cast<float*>(buffers[2])[i] =
        static_cast<const float*>(buffers[0])[i] - static_cast<float>(label);
  }
}

// buffers: weight, gradient.
void descend(void* const* buffers, const int64_t* sizes, int64_t* faults, int64_t begin,
             int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    static_cast<float*>(buffers[0])[i] -= 0.01F * static_cast<const float*>(buffers[1])[i];
  }
}

// buffers: int64 values, their sum. sizes: how many. One work item.
void total(void* const* buffers, const int64_t* sizes, int64_t* faults, int64_t begin,
           int64_t end) {
  int64_t sum = 0;
  for (int64_t i = 0; i < sizes[0]; ++i) sum += static_cast<const int64_t*>(buffers[0])[i];
  *static_cast<int64_t*>(buffers[1]) = sum;
}

// buffers: int64 result. sizes: its first value.
void count_up(void* const* buffers, const int64_t* sizes, int64_t* faults, int64_t begin,
              int64_t end) {
  for (int64_t i = begin; i < end; ++i) static_cast<int64_t*>(buffers[0])[i] = sizes[0] + i;
}

// buffers: from, to. sizes: the first word to take. A work item is a word of four bytes.
void take(void* const* buffers, const int64_t* sizes, int64_t* faults, int64_t begin, int64_t end) {
  std::memcpy(static_cast<char*>(buffers[1]) + 4 * begin,
              static_cast<const char*>(buffers[0]) + 4 * (sizes[0] + begin), 4 * (end - begin));
}

// buffers: floats.
void clear(void* const* buffers, const int64_t* sizes, int64_t* faults, int64_t begin,
           int64_t end) {
  for (int64_t i = begin; i < end; ++i) static_cast<float*>(buffers[0])[i] = 0;
}

// buffers: sums, terms.
void add(void* const* buffers, const int64_t* sizes, int64_t* faults, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i)
    static_cast<float*>(buffers[0])[i] += static_cast<const float*>(buffers[1])[i];
}
}
