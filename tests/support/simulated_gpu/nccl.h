// A model of torch's nccl backend up to 2.14, from its source and nccl's. It shows how rankwise reacts, not how nccl behaves.
//
// A call returns once it is queued. Calls that do not pair up never end, and nobody notices a rank that has gone.
#pragma once
#include <filesystem>
#include <fstream>
#include <iostream>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "kernels.h"

namespace simulated {

using Tensors = std::vector<Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;

// The connection between the ranks of one communicator. A message is a file, so a wait for one can be aborted.
class Link {
 public:
  std::filesystem::path folder;
  std::atomic<bool> is_aborted = false;
  std::atomic<c10d::ErrorType> error = c10d::ErrorType::SUCCESS;
  std::vector<std::filesystem::path> undelivered;  // Sends that are done on the device, and wait for their receiver.

  Link(int rank, int size, std::chrono::milliseconds timeout) : rank_(rank), size_(size), timeout_(timeout) {}

  std::filesystem::path put(const std::string& topic, int to, const std::string& bytes) {
    auto path = next_path(topic, rank_, to);
    std::ofstream(path.string() + ".draft", std::ios::binary) << bytes;
    std::filesystem::rename(path.string() + ".draft", path);
    return path;
  }

  std::string take(const std::string& topic, int from) {
    auto path = next_path(topic, from, rank_);
    wait_until([&] { return std::filesystem::exists(path); });
    std::string bytes(std::filesystem::file_size(path), 0);
    std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size());
    std::filesystem::remove(path);
    return bytes;
  }

  std::vector<std::string> share(const std::string& topic, const std::string& own) {
    std::vector<std::string> all;
    for (int peer = 0; peer < size_; ++peer)
      if (peer != rank_) put(topic, peer, own);
    for (int peer = 0; peer < size_; ++peer) all.push_back(peer == rank_ ? own : take(topic, peer));
    return all;
  }

  void wait_until(const std::function<bool()>& condition) {
    auto start = std::chrono::steady_clock::now();
    while (!condition()) {
      auto waited = std::chrono::steady_clock::now() - start;
      if (is_aborted) throw Aborted();
      if (waited > timeout_) {
        std::cerr << "Watchdog caught collective operation timeout" << std::endl;
        if (variable("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "1") std::abort();
        // As torchrun sets it: the watchdog aborts the communicator, and the process lives for 15 s more.
        error = c10d::ErrorType::TIMEOUT;
        is_aborted = true;
        std::thread([] { std::this_thread::sleep_for(std::chrono::seconds(15)), std::abort(); }).detach();
      }
      std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 4, std::chrono::milliseconds(20)));
    }
  }

 private:
  std::filesystem::path next_path(const std::string& topic, int from, int to) {
    std::string name = c10::str(topic, "-", from, "-", to);
    std::lock_guard lock(mutex_);
    return folder / c10::str(name, "-", counts_[name]++);
  }

  int rank_, size_;
  std::chrono::milliseconds timeout_;
  std::mutex mutex_;
  std::map<std::string, int> counts_;
};

// What the flight recorder keeps of a communicator. Sends and receives have numbers of their own.
struct Progress {
  std::atomic<int64_t> enqueued = -1, completed = -1;
};
inline std::deque<Progress>& progress = *new std::deque<Progress>;
inline std::vector<std::string> calls;  // For tests of what reaches nccl.
inline std::atomic<int> live_graphs = 0;

// The stream keeps the order, so there is nothing to wait for.
struct QueuedWork : c10d::Work {
  Tensors outputs;
  uint64_t position = stream.position();

  explicit QueuedWork(Tensors outputs) : outputs(std::move(outputs)) {}
  bool wait(std::chrono::milliseconds) override { return true; }
  bool isCompleted() override { return stream.has_reached(position); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs);
    return future;
  }
};

class Nccl : public c10d::Backend {
 public:
  struct Options : Backend::Options {
    Options() : Backend::Options("nccl") {}
    c10::intrusive_ptr<Nccl> split_from;
  };

  c10::intrusive_ptr<Options> options;
  size_t uid = progress.size();

  Nccl(c10::intrusive_ptr<c10d::Store> store, int rank, int size, c10::intrusive_ptr<Options> options)
      : Backend(rank, size),
        options(options),
        store_(store),
        link_(std::make_shared<Link>(rank, size, options->timeout)),
        progress_(&progress.emplace_back()) {}

  const std::string getBackendName() const override { return "nccl"; }
  bool supportsSplitting() const override { return true; }
  bool supportsCoalescing() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }

  c10d::ErrorType getError() override { return link_->error; }

  // Connecting and leaving

  void eagerConnectSingleDevice(Device device) override {
    if (device_) {
      TORCH_CHECK(*device_ == device, "Attempt to perform collective on ", device, ", but the group uses ", *device_);
      return;
    }
    TORCH_CHECK(!has_fault("memory"), "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error, NCCL version 2.0.0\n",
                "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'");
    if (options->split_from) options->split_from->split_off();
    if (rank_ == 0) {
      std::string folder = variable("SIMULATED_GPU_FOLDER") + "/nccl-XXXXXX";
      store_->set("id", std::string(mkdtemp(folder.data())));
    }
    link_->folder = store_->get_to_str("id");  // Under the store's own timeout, not the group's.
    auto places = link_->share("place", c10::str(variable("NCCL_HOSTID"), " ", device));
    TORCH_CHECK(std::set(places.begin(), places.end()).size() == places.size(), "NCCL error: Duplicate GPU detected");
    device_ = device;
  }

  // ncclCommSplit takes all ranks of the parent.
  void split_off() { link_->share("split", ""); }

  void shutdown() override {
    if (!device_) return;
    stream.wait_for(last_position_);
    for (auto& path : link_->undelivered) link_->wait_until([&] { return !std::filesystem::exists(path); });
    while (live_graphs || has_fault("destroy")) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (variable("NCCL_HOSTID").empty()) link_->share("destroy", "");  // nccl has a barrier of the host's ranks.
  }

  void abort() override {
    link_->is_aborted = true;
    for (auto& path : link_->undelivered) std::filesystem::remove(path);
    for (int peer = 0; device_ && peer < size_; ++peer) link_->put("destroy", peer, "");  // Its sockets close.
  }

  // Collectives

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& how) override {
    return collective("all_reduce", tensors[0], tensors, [op = how.reduceOp.op_](auto& parts) { return reduced(parts, op); });
  }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& how) override {
    return collective(c10::str("broadcast from ", how.rootRank), tensors[0], tensors,
                      [root = how.rootRank](auto& parts) { return parts[root]; });
  }

  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return collective("all_gather", inputs[0], outputs[0], [](auto& parts) { return at::cat(parts); });
  }

  Work _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions&) override {
    TORCH_CHECK(output.dtype() == input.dtype() && output.numel() == size_ * input.numel(), "unequal sizes or dtypes");
    return collective("all_gather", input, {output}, [](auto& parts) { return at::cat(parts); });
  }

  Work _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& how) override {
    TORCH_CHECK(output.dtype() == input.dtype() && input.numel() == size_ * output.numel(), "unequal sizes or dtypes");
    return collective("reduce_scatter", input, {output}, [op = how.reduceOp.op_, rank = rank_](auto& parts) {
      return reduced(parts, op).view({int64_t(parts.size()), -1})[rank];
    });
  }

  // Its device is the bound one, the one in use, or else a guess.
  Work barrier(const c10d::BarrierOptions& how) override {
    Device guess(kCUDA, how.device_ids.empty() ? rank_ % device_count() : how.device_ids[0]);
    Tensors one = {at::zeros({1}, at::TensorOptions(bound_device_id_.value_or(device_.value_or(guess))))};
    Work work = allreduce(one, {});
    stream.wait_for(stream.position());
    return work;
  }

  // Sends and receives. One that is not batched holds up the stream until its peer has made the opposite call,
  // unless it is a small send to another host.

  Work send(Tensors& tensors, int to, int) override { return transfer({flat(tensors[0]), to, true}); }
  Work recv(Tensors& tensors, int from, int) override { return transfer({flat(tensors[0]), from, false}); }
  void startCoalescing() override { batch_.emplace(); }
  Work endCoalescing() override { return launch_transfers("batch", *std::exchange(batch_, std::nullopt)); }

 private:
  struct Transfer {
    Tensor memory;
    int peer;
    bool is_send;
  };

  static Tensor reduced(const Tensors& parts, c10d::ReduceOp::RedOpType op) {
    using Op = c10d::ReduceOp;
    Tensor total = parts[0];
    for (size_t rank = 1; rank < parts.size(); ++rank)  // A comparison loses a NaN, as nccl's may.
      total = op == Op::MIN       ? total.fmin(parts[rank])
              : op == Op::MAX     ? total.fmax(parts[rank])
              : op == Op::PRODUCT ? total * parts[rank]
                                  : total + parts[rank];
    return op == Op::AVG ? total / double(parts.size()) : total;
  }

  static std::string bytes_of(const Tensor& tensor) { return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()}; }

  static void never_end(Link& link, const std::string& why) {
    if (!why.empty()) std::cerr << "simulated nccl hangs: " << why << std::endl;
    link.wait_until([] { return false; });
  }

  // The tensor's memory, if nccl would take it.
  Tensor flat(const Tensor& tensor) {
    using namespace at;
    static const std::set dtypes = {kBool, kByte, kChar, kInt, kLong, kHalf, kBFloat16, kFloat, kDouble};
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    TORCH_CHECK_TYPE(dtypes.contains(tensor.scalar_type()), "Input tensor data type is not supported for NCCL");
    eagerConnectSingleDevice(tensor.device());
    return on_host(tensor).as_strided({tensor.numel()}, {1});
  }

  Work collective(const std::string& name, const Tensor& input, const Tensors& outputs,
                  std::function<Tensor(const Tensors&)> result) {
    Tensor own = flat(input);
    Tensors targets;
    for (const Tensor& output : outputs) targets.push_back(flat(output));
    std::string label = c10::str(name, " of ", own.numel(), " ", own.scalar_type());
    launch(label, ++collectives_, [=, link = link_] {
      for (const std::string& other : link->share("label", label))
        if (other != label) never_end(*link, label + " meets " + other);
      Tensors parts;
      for (std::string& bytes : link->share("data", bytes_of(own)))
        parts.push_back(at::from_blob(bytes.data(), own.sizes(), own.options()).clone());
      Tensor whole = result(parts).view({int64_t(targets.size()), targets[0].numel()});
      for (size_t index = 0; index < targets.size(); ++index) targets[index].copy_(whole[index]);
    });
    return c10::make_intrusive<QueuedWork>(outputs);
  }

  Work transfer(Transfer one) {
    if (!batch_) return launch_transfers(one.is_send ? "send" : "recv", {one});
    batch_->push_back(one);
    return c10::make_intrusive<QueuedWork>(Tensors{});
  }

  Work launch_transfers(const std::string& label, std::vector<Transfer> transfers) {
    launch(label, ++transfers_, [transfers, link = link_] {
      std::vector<std::filesystem::path> sent;
      for (auto& [memory, peer, is_send] : transfers)
        if (is_send) sent.push_back(link->put("message", peer, bytes_of(memory)));
      for (auto& [memory, peer, is_send] : transfers) {
        if (is_send) continue;
        std::string bytes = link->take("message", peer);
        if (bytes.size() != memory.nbytes()) never_end(*link, "a message has another size than its buffer");
        memcpy(memory.data_ptr(), bytes.data(), bytes.size());
      }
      for (auto& path : sent) {
        std::error_code is_taken;
        bool is_buffered = !variable("NCCL_HOSTID").empty() && std::filesystem::file_size(path, is_taken) <= 1024;
        if (is_buffered) link->undelivered.push_back(path);
        else link->wait_until([&] { return !std::filesystem::exists(path); });
      }
    });
    return c10::make_intrusive<QueuedWork>(Tensors{});
  }

  void launch(const std::string& label, int64_t number, Kernel kernel) {
    TORCH_CHECK(!link_->is_aborted, "NCCL communicator was aborted on rank ", rank_);
    calls.push_back(label);
    bool is_recorded = !stream.capture;
    if (is_recorded) progress_->enqueued = number;
    stream.launch([=, link = link_, progress = progress_, is_down = has_fault("link")] {
      if (is_down) never_end(*link, "");
      kernel();
      if (is_recorded) progress->completed = number;
    });
    last_position_ = stream.position();
  }

  c10::intrusive_ptr<c10d::Store> store_;
  std::shared_ptr<Link> link_;
  Progress* progress_;
  Maybe<Device> device_;
  Maybe<std::vector<Transfer>> batch_;
  uint64_t collectives_ = 0, transfers_ = 0, last_position_ = 0;
};

}  // namespace simulated
