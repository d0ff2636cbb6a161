// The device's one stream: kernels run in order, on a thread of their own, and the host does not wait for them.
#pragma once
#include <ATen/core/LegacyTypeDispatch.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace simulated {

using Kernel = std::function<void()>;
using Graph = std::vector<Kernel>;

// Thrown by a kernel whose communicator was aborted. As on a GPU, its output stays unwritten, and nobody is told.
struct Aborted {};

class Stream {
 public:
  std::atomic<bool> forbids_waits = false;  // torch.cuda.set_sync_debug_mode("error")
  std::atomic<Graph*> capture = nullptr;    // While it is set, kernels are stored there and not run.

  std::atomic<int> waits = 0;
  static inline thread_local bool is_inside_an_operation = false;

  void launch(Kernel kernel) {
    if (capture) {
      capture.load()->push_back(std::move(kernel));
      return;
    }
    std::lock_guard lock(mutex_);
    if (launched_++ == 0) std::thread([this] { serve(); }).detach();
    queue_.push_back(std::move(kernel));
    changed_.notify_all();
  }

  // For a kernel that waits for nobody, so that the usual case needs no second thread.
  void run(Kernel kernel) { is_idle() ? kernel() : launch(std::move(kernel)); }

  uint64_t position() const { return launched_; }
  bool has_reached(uint64_t position) const { return finished_ >= position; }
  bool is_idle() const { return !capture && has_reached(position()); }

  void wait_for(uint64_t position) {
    TORCH_CHECK(!capture, "operation not permitted when stream is capturing");
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return has_reached(position); });
  }

  void synchronize() {
    TORCH_CHECK(!forbids_waits, "called a synchronizing CUDA operation");
    waits += !is_inside_an_operation;
    wait_for(position());
  }

 private:
  void serve() {
    at::AutoDispatchBelowADInplaceOrView no_autograd;
    while (true) {
      try {
        next()();
      } catch (const Aborted&) {
      }
      std::lock_guard lock(mutex_);
      ++finished_;
      changed_.notify_all();
    }
  }

  Kernel next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !queue_.empty(); });
    Kernel kernel = std::move(queue_.front());
    queue_.pop_front();
    return kernel;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Kernel> queue_;
  std::atomic<uint64_t> launched_ = 0, finished_ = 0;
};

inline Stream& stream = *new Stream;  // Never destroyed, as its thread may still wait when the process exits.

}  // namespace simulated
