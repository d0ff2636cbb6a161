// Operations on cuda tensors. They run the CPU's kernels, but behind whatever the stream still has to do.
#pragma once
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "device.h"

namespace simulated {

using at::Tensor, c10::IntArrayRef, c10::IValue, torch::jit::Stack;
template <class T>
using Maybe = std::optional<T>;

// The same memory, as a CPU tensor.
inline Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// Memory and copies

inline const c10::DispatchKeySet cuda_keys(c10::DispatchKey::CUDA);

inline Tensor empty(IntArrayRef sizes, Maybe<c10::ScalarType> dtype, Maybe<c10::Layout>, Maybe<Device> device,
                    Maybe<bool>, Maybe<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &memory, cuda_keys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, Maybe<c10::ScalarType> dtype, Maybe<c10::Layout>,
                            Maybe<Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &memory, cuda_keys, c10::dtype_or_default(dtype));
}

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  bool is_to_pageable = to.is_cpu() && !pinned.holds(to.data_ptr());  // CUDA copies to such memory only in step with the host.
  if (to.is_cpu() != from.is_cpu() && (!non_blocking || is_to_pageable)) stream.synchronize();
  stream.run([to = on_host(to), from = from.is_cpu() ? from.clone() : on_host(from)] { to.copy_(from); });
  return to;
}

inline const Tensor& change_size(const Tensor& tensor, IntArrayRef sizes, Maybe<c10::MemoryFormat> format) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const c10::Storage& storage = tensor.storage();
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (tensor.numel() && needed > storage.nbytes()) {
    c10::DeviceGuard guard(tensor.device());
    c10::DataPtr grown = memory.allocate(needed);
    if (storage.nbytes()) memory.copy_data(grown.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(grown));
    storage.set_nbytes(needed);
  }
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

inline Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  Tensor target = change_size(to, from.sizes(), std::nullopt);
  return copy(target, from, true);
}

inline Tensor& set_view(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

inline Tensor& set_whole(Tensor& tensor, c10::Storage storage) {
  int64_t length = storage.nbytes() / tensor.itemsize();
  return set_view(tensor, storage, 0, {length}, {1});
}

// The CPU's kernel takes no generator, so it would draw from the CPU's.
inline std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, Maybe<bool>) {
  Tensor mask = at::empty_like(input, at::kBool).bernoulli_(1 - p);
  return {input * mask / (1 - p), mask};
}

// All other operations

// The values, with `change` applied to each tensor in them.
inline Stack map_tensors(c10::ArrayRef<IValue> values, const std::function<Tensor(const Tensor&)>& change) {
  Stack changed;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      changed.push_back(change(value.toTensor()));
    } else if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const IValue& item : map_tensors(value.toListRef(), change)) list.push_back(item);
      changed.push_back(list);
    } else {
      changed.push_back(value);
    }
  }
  return changed;
}

inline std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  map_tensors(values, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

inline Device common_device(const std::string& name, c10::ArrayRef<IValue> arguments) {
  Maybe<Device> seen;
  bool takes_cpu_indices = name == "aten::index" || name == "aten::_index_put_impl_";
  for (const Tensor& tensor : tensors_in(arguments)) {
    if (tensor.is_cpu() && (!tensor.dim() || takes_cpu_indices)) continue;
    TORCH_CHECK(!seen || *seen == tensor.device(), "Expected all tensors to be on the same device, but ", name, " got ",
                *seen, " and ", tensor.device());
    seen = tensor.device();
  }
  return seen.value_or(Device(kCUDA, current_device));
}

// Return the outputs now, and fill them when the stream gets there. False if their shapes depend on the data.
inline bool launch_later(const c10::OperatorHandle& op, Stack* stack, Device device) {
  size_t count = op.schema().arguments().size();
  c10::ArrayRef<IValue> arguments = torch::jit::last(*stack, count);
  std::vector<std::pair<Tensor, Tensor>> stand_ins;
  Stack shapes = map_tensors(arguments, [&](const Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    Tensor meta = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
    return stand_ins.emplace_back(meta, tensor).first;
  });
  try {
    op.callBoxed(&shapes);
  } catch (const std::exception&) {
    return false;
  }
  for (auto& [meta, tensor] : stand_ins) change_size(tensor, meta.sizes(), std::nullopt);
  Stack results = map_tensors(shapes, [&](const Tensor& result) {
    for (auto& [meta, tensor] : stand_ins)
      if (meta.is_same(result)) return tensor;
    return at::empty_strided(result.sizes(), result.strides(), result.options().device(device));
  });
  Stack inputs = map_tensors(arguments, [](const Tensor& tensor) {
    return tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.clone() : on_host(tensor);
  });
  stream.launch([op, inputs, outputs = map_tensors(results, on_host)] {
    Stack values = inputs;
    op.callBoxed(&values);
    for (size_t place = 0; place < outputs.size(); ++place) {
      auto targets = tensors_in(outputs[place]), computed = tensors_in(values[place]);
      for (size_t index = 0; index < std::min(targets.size(), computed.size()); ++index)
        if (computed[index].numel() && targets[index].numel() && computed[index].data_ptr() != targets[index].data_ptr())
          targets[index].copy_(computed[index]);
    }
  });
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
  return true;
}

inline void run_now(const c10::OperatorHandle& op, Stack* stack) {
  bool forbade_waits = stream.forbids_waits.exchange(false);  // The copies to the CPU are not the program's.
  bool was_inside = std::exchange(stream.is_inside_an_operation, true);
  auto restore = c10::make_scope_exit([&] { stream.forbids_waits = forbade_waits, stream.is_inside_an_operation = was_inside; });
  at::native::cpu_fallback(op, stack, true);
}

inline void any_operation(const c10::OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  const auto& parameters = op.schema().arguments();
  Device device = common_device(name, torch::jit::last(*stack, parameters.size()));
  if (auto place = op.schema().argumentIndexWithName("generator")) {
    IValue& generator = torch::jit::peek(*stack, *place, parameters.size());
    TORCH_CHECK(generator.isNone(), "Expected a 'cuda' device type for generator but found 'cpu'");
    generator = random_states[device.index()].for_next_kernel();
  }
  bool reads_values = false;
  for (auto each : {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal", "aten::_unique2"})
    reads_values |= name == each;
  if (reads_values) stream.synchronize();
  bool works_in_place = name == "aten::native_batch_norm";  // Its schema does not say so, and `run_now` uses copies.
  if (reads_values || (stream.is_idle() && !works_in_place) || !launch_later(op, stack, device)) run_now(op, stack);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&any_operation>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("resize_", change_size);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("set_.source_Storage", set_whole);
  library.impl("native_dropout", dropout);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

}  // namespace simulated
