// The one function of GCC's OpenMP runtime that the library calls, on std::thread. The thread
// sanitizer cannot see how libgomp starts and joins its threads, and would report races that are
// not there. This adds no ordering but the start and the join, which OpenMP promises too.
#include <thread>
#include <vector>

extern "C" void GOMP_parallel(void (*region)(void*), void* data, unsigned threads, unsigned) {
  std::vector<std::thread> others;
  for (unsigned i = 1; i < threads; ++i) others.emplace_back(region, data);
  region(data);
  for (std::thread& other : others) other.join();
}
