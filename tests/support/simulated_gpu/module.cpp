// The Python module `_simulated_gpu`. Loading the library registers the device, which must come before torch starts.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "nccl.h"

namespace py = pybind11;
using namespace simulated;

struct CUDAGraph {
  Graph kernels;
  bool is_live = ++live_graphs;

  void reset() { live_graphs -= std::exchange(is_live, false); }
  ~CUDAGraph() { reset(); }
};

PYBIND11_MODULE(_simulated_gpu, module) {
  using no_gil = py::call_guard<py::gil_scoped_release>;

  module.def("device_count", [] { return int(device_count()); });
  module.def("current_device", [] { return int(current_device); });
  module.def("set_device", [](int index) { Guard().setDevice(Device(kCUDA, index)); });
  module.def("synchronize", [](py::handle) { stream.synchronize(); }, py::arg("device") = py::none(), no_gil());
  module.def("forbid_waits", [](bool forbids) { stream.forbids_waits = forbids; });
  module.def("sleep", [](int64_t cycles) {
    stream.launch([cycles] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles)); });
  });
  module.def("random_state", [](int index) { return std::pair(random_states[index].seed, random_states[index].offset); });
  module.def("set_random_state", [](int index, uint64_t seed, uint64_t offset) { random_states[index] = {seed, offset}; });
  module.def("is_capturing", [] { return stream.capture != nullptr; });
  module.def("take_calls", [] { return std::exchange(calls, {}); });
  module.def("take_waits", [] { return stream.waits.exchange(0); });
  module.def("take_pinned", [] { return pinned.allocations.exchange(0); });
  module.def("progress", [] {
    std::vector<std::pair<int64_t, int64_t>> marks;
    for (auto& each : progress) marks.emplace_back(each.enqueued, each.completed);
    return marks;
  });

  py::class_<CUDAGraph>(module, "CUDAGraph", py::dynamic_attr())
      .def(py::init())
      .def("reset", &CUDAGraph::reset)
      .def("capture_begin", [](CUDAGraph& graph) { stream.capture = &graph.kernels; })
      .def("capture_end", [](CUDAGraph&) { stream.capture = nullptr; })
      .def("replay", [](CUDAGraph& graph) {
        for (const Kernel& kernel : graph.kernels) stream.launch(kernel);
      });

  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>> backend(module, "ProcessGroupNCCL");
  backend.def(py::init<c10::intrusive_ptr<c10d::Store>, int, int, c10::intrusive_ptr<Nccl::Options>>())
      .def_readonly("options", &Nccl::options)
      .def_readonly("uid", &Nccl::uid)
      .def("perform_nocolor_split", [](Nccl& nccl, py::handle) { nccl.split_off(); }, no_gil())
      .def("get_error", &Nccl::getError)
      .def("_group_start", [](Nccl&) {})
      .def("_group_end", [](Nccl&) {});
  py::class_<Nccl::Options, c10d::Backend::Options, c10::intrusive_ptr<Nccl::Options>>(backend, "Options", py::dynamic_attr())
      .def(py::init())
      .def_readwrite("split_from", &Nccl::Options::split_from);
}
