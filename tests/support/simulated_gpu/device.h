// What torch asks of a kind of device: which one is current, streams, events, memory and random state.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "stream.h"

namespace simulated {

using c10::Device, c10::DeviceIndex, c10::kCPU, c10::kCUDA;

inline thread_local DeviceIndex current_device = 0;

inline std::string variable(const char* name) { return getenv(name) ? getenv(name) : ""; }
inline bool has_fault(const char* name) { return variable("SIMULATED_GPU_FAULT") == name; }
inline DeviceIndex device_count() { return std::max(1, atoi(variable("SIMULATED_GPU_COUNT").c_str())); }

// As with CUDA's generator, the state is a seed and an offset, which moves when a kernel is launched.
struct Random {
  uint64_t seed = 0, offset = 0;
  at::Generator for_next_kernel() { return at::detail::createCPUGenerator(seed + 0x9E3779B9 * ++offset); }
};
inline Random random_states[64];

// A position in the stream, and the time at which the stream got there.
struct Event {
  uint64_t position = 0;
  std::shared_ptr<std::chrono::steady_clock::time_point> time = std::make_shared<std::chrono::steady_clock::time_point>();
};

// All of torch's streams are the one stream.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream other) const override { return other; }
  bool queryStream(const c10::Stream&) const override { return stream.is_idle(); }
  void synchronizeStream(const c10::Stream&) const override { stream.synchronize(); }
  void synchronizeDevice(const DeviceIndex) const override { stream.synchronize(); }

  void record(void** event, const c10::Stream&, const DeviceIndex, const c10::EventFlag flag) const override {
    if (!*event) *event = new Event;
    auto& own = *static_cast<Event*>(*event);
    if (flag == c10::EventFlag::BACKEND_DEFAULT) stream.run([time = own.time] { *time = std::chrono::steady_clock::now(); });
    own.position = stream.position();
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override {
    TORCH_CHECK(!stream.capture, "operation not permitted when stream is capturing");
    return !event || stream.has_reached(static_cast<Event*>(event)->position);
  }
  void synchronizeEvent(void* event) const override {
    TORCH_CHECK(!stream.forbids_waits, "called a synchronizing CUDA operation");
    if (event) stream.wait_for(static_cast<Event*>(event)->position);
  }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "Both events must be completed before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(*static_cast<Event*>(end)->time - *static_cast<Event*>(start)->time).count();
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Host memory, filled with junk. It is freed in the stream's order, so a queued kernel never loses its data.
struct Memory final : c10::Allocator {
  static void release(void* data) {
    if (!stream.capture) stream.run([data] { free(data); });
  }
  c10::DataPtr allocate(size_t size) override {
    void* data = size ? memset(aligned_alloc(64, (size + 63) / 64 * 64), 0xAB, size) : nullptr;
    return {data, data, &release, Device(kCUDA, current_device)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t size) const override {
    stream.run([=] { memcpy(to, from, size); });
  }
};
inline Memory memory;

// Pinned host memory.
struct Pinned final : c10::Allocator {
  static inline std::mutex& mutex = *new std::mutex;
  static inline std::map<char*, size_t>& blocks = *new std::map<char*, size_t>;
  static inline std::atomic<int> allocations = 0;

  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(static_cast<char*>(data));
    free(data);
  }
  static bool holds(const void* data) {
    std::lock_guard lock(mutex);
    auto after = blocks.upper_bound((char*)data);
    return after != blocks.begin() && (char*)data < std::prev(after)->first + std::prev(after)->second;
  }
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK(!has_fault("pin"), "CUDA error: out of memory");
    std::lock_guard lock(mutex);
    void* data = aligned_alloc(64, size / 64 * 64 + 64);
    blocks[static_cast<char*>(data)] = size;
    ++allocations;
    return {data, data, &release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
inline Pinned pinned;

}  // namespace simulated

REGISTER_ALLOCATOR(c10::kCUDA, &simulated::memory)

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return simulated::device_count(); }
  DeviceIndex deviceCount() const override { return simulated::device_count(); }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated::pinned; }
  bool isPinnedPtr(const void* data) const override { return simulated::pinned.holds(data); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace c10d {
// DDP needs a timer for each kind of device.
struct NoTimer : Timer {
  NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer);
}  // namespace c10d
