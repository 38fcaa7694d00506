// Stands in for torch's CPU allocator, and counts. torch's profiler misses what other threads free.

#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <new>

static std::atomic<long> held, peak;

namespace c10 {

void* alloc_cpu(size_t bytes) {
    void* block = nullptr;
    if (bytes && posix_memalign(&block, 64, bytes)) throw std::bad_alloc();
    long now = held += malloc_usable_size(block), before = peak;
    while (now > before && !peak.compare_exchange_weak(before, now)) {}
    return block;
}

void free_cpu(void* block) {
    held -= malloc_usable_size(block);
    free(block);
}

}

extern "C" long peak_bytes() { return peak; }
