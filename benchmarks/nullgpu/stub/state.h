// What the parts of the stub share: the GPU, the counters, and which addresses belong to whom.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#define EXPORT extern "C" __attribute__((visibility("default")))

// Copies up to this size really happen, so that lengths, flags and pickled objects survive a trip to the GPU.
constexpr size_t kRealCopyBytes = 64 << 10;

// Address ranges that do not overlap, by their start.
using Ranges = std::map<const char*, size_t>;
using Counts = std::map<std::string_view, long>;

inline long setting(const char* name, long fallback) {
  const char* value = getenv(name);
  return value ? atol(value) : fallback;
}

struct State {
  const int gpus = setting("NULLGPU_GPUS", 1);
  const int capability = setting("NULLGPU_CAPABILITY", 90);
  const int multiprocessors = setting("NULLGPU_MULTIPROCESSORS", 132);
  const int driver = setting("NULLGPU_DRIVER", 13000);
  const size_t total_bytes = setting("NULLGPU_BYTES", 80l << 30);

  std::recursive_mutex mutex;
  Counts counts;
  Counts* capture = nullptr;  // The graph that is being captured, if any.
  Ranges device, pinned;
  Ranges written;  // The parts of the GPU that hold anything but zeros.
  size_t used_bytes = 500 << 20;  // The context's.
  size_t pinned_bytes = 0, pinned_peak = 0;
};

// Never destroyed: torch still calls in while the process exits.
inline State& state() {
  static State* instance = new State;
  return *instance;
}

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(state().mutex) {}
};

inline bool contains(const Ranges& ranges, const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return false;
  auto [start, size] = *std::prev(after);
  return address < start + size;
}

// `name` must be a literal.
inline void count(std::string_view name, long amount = 1) {
  Lock lock;
  (state().capture ? *state().capture : state().counts)[name] += amount;
}

// Kernels, fills and copies within the GPU that this thread has issued. The roofline reads it around each operator.
inline thread_local long issued = 0;

inline int count_launch(const char* kind = nullptr) {
  issued++;
  count("kernel_launches");
  if (kind) count(kind);
  return 0;
}

template <typename Handle>
int make_handle(Handle* handle) {
  static uintptr_t last = 0x1000;
  *handle = reinterpret_cast<Handle>(__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED));
  return 0;
}

// In memory.cpp.
void write_to_card(void* target, const void* source, size_t size);
