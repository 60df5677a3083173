// An accelerator whose memory is the host's and whose kernels are the CPU's. It fills torch's slot for an HPU, as
// Gaudi's own bridge does, and refuses what a real device refuses.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/HPUHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

// Python reads and sets these through ctypes.
extern "C" {
std::atomic<int64_t> allocated{0}, peak{0}, capacity{INT64_MAX}, waits{0};
}

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;
using torch::jit::Stack;

const c10::Device DEVICE(c10::kHPU, 0);
const c10::DispatchKeySet ON_DEVICE(c10::DispatchKey::HPU), ON_HOST(c10::DispatchKey::CPU);

// Memory

struct CountingAllocator : c10::Allocator {
  // Before each block, for its size. It keeps the alignment that the CPU's kernels get on the host.
  static constexpr size_t HEADER = 64;

  static void release(void* block) {
    allocated -= *static_cast<int64_t*>(block);
    free(block);
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, DEVICE};
    TORCH_CHECK_WITH(OutOfMemoryError, int64_t(bytes) <= capacity - allocated, "HPU out of memory. Tried to allocate ",
                     bytes, " bytes, with ", allocated.load(), " of ", capacity.load(), " in use");
    auto block = static_cast<char*>(aligned_alloc(HEADER, (bytes / HEADER + 2) * HEADER));
    memset(block + HEADER, 0, bytes);
    *reinterpret_cast<int64_t*>(block) = bytes;
    peak = std::max(peak.load(), allocated += bytes);
    return {block + HEADER, block, release, DEVICE};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(c10::kHPU, &allocator)

// The same bytes as a CPU tensor. A kernel that resizes it moves it to memory of the host's own.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_hpu()) return tensor;
  auto owner = new c10::Storage(tensor.storage());
  c10::DataPtr bytes(owner->mutable_data(), owner, [](void* it) { delete static_cast<c10::Storage*>(it); }, at::kCPU);
  c10::Storage storage({}, owner->nbytes(), std::move(bytes), c10::GetCPUAllocator(), /*resizable=*/true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), ON_HOST, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, ON_DEVICE, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout> = {}, optional<at::Device> = {}, optional<bool> = {}) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, ON_DEVICE, c10::dtype_or_default(dtype));
}

const Tensor& resized(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat> = {}) {
  if (tensor.sizes() == sizes) return tensor;
  const auto& storage = tensor.storage();
  size_t bytes = (c10::multiply_integers(sizes) + tensor.storage_offset()) * tensor.itemsize();
  if (bytes > storage.nbytes()) {
    auto larger = allocator.allocate(bytes);
    if (storage.nbytes()) memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

Tensor& set_part(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto own = tensor.unsafeGetTensorImpl();
  own->set_storage_keep_dtype(std::move(storage));
  own->set_storage_offset(offset);
  strides.empty() ? own->set_sizes_contiguous(sizes) : own->set_sizes_and_strides(sizes, strides);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, at::Storage storage) {
  int64_t count = storage.nbytes() / tensor.itemsize();
  return set_part(tensor, std::move(storage), 0, {count}, {1});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& source) {
  return set_part(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

Tensor transfer(const Tensor& from, const Tensor& to, bool /*non_blocking*/) {
  if (to.numel() == 0) return to;
  if (to.is_cpu()) ++waits;
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor on_device(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  auto dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  return transfer(dense, empty_strided(dense.sizes(), dense.strides(), dense.scalar_type()), false);
}

// Random numbers

struct DeviceGenerator : c10::GeneratorImpl {
  // With it, a seed draws other numbers here than on the host.
  static constexpr uint64_t SALT = 0x5eed;
  at::Generator host = at::detail::createCPUGenerator(c10::default_rng_seed_val ^ SALT);

  DeviceGenerator() : GeneratorImpl(DEVICE, ON_DEVICE) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ SALT); }
  uint64_t current_seed() const override { return host.current_seed() ^ SALT; }
  uint64_t seed() override { return host.seed() ^ SALT; }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.getIntrusivePtr()->get_state(); }
  DeviceGenerator* clone_impl() const override {
    auto twin = new DeviceGenerator;
    twin->host = host.clone();
    return twin;
  }
};

at::Generator default_generator = at::make_generator<DeviceGenerator>();

// While it lives, the CPU's kernels draw from this generator. Not all of them take one as an argument.
struct DrawingFrom {
  at::Generator ours, hosts = at::detail::getDefaultCPUGenerator();

  explicit DrawingFrom(at::Generator generator) : ours(std::move(generator)) {
    TORCH_CHECK(ours.device().is_hpu(), "Expected a 'hpu' device type for generator but found '", ours.device(), "'");
    swap();
  }
  ~DrawingFrom() { swap(); }
  void swap() {
    auto state = ours.get_state();
    ours.set_state(hosts.get_state());
    hosts.set_state(state);
  }
};

// Kernels

template <class Change>
c10::IValue with_tensors_changed(const c10::IValue& value, Change change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, with_tensors_changed(list.get(at), change));
  return list;
}

void run_collective(const c10::OperatorHandle& op, Stack* stack) {
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    if (value->isCustomClass() && value->type() == c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>()) {
      // The group itself has no backend for the host, so that it refuses the host's tensors as NCCL does.
      auto group = value->toCustomClass<c10d::ProcessGroup>();
      auto twin = c10::make_intrusive<c10d::ProcessGroup>(group->getStore(), group->getRank(), group->getSize());
      twin->setBackend(at::kCPU, c10d::ProcessGroup::GLOO, group->getBackend(c10::kHPU));
      *value = twin;
    }
    *value = with_tensors_changed(*value, [&](const Tensor& tensor) {
      TORCH_CHECK(!tensor.defined() || tensor.is_hpu(), "Tensors must be on the device (", op.schema().name(), ")");
      return on_host(tensor);
    });
  }
  op.redispatchBoxed(ON_HOST, stack);
  // A stream would keep the order of this and the next kernel.
  if (!op.schema().name().starts_with("c10d::send") && !op.schema().name().starts_with("c10d::recv") &&
      !stack->empty() && stack->back().isCustomClass())
    stack->back().toCustomClass<c10d::Work>()->wait();
}

void run_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  if (schema.name().starts_with("c10d::")) return run_collective(op, stack);
  const size_t first = stack->size() - schema.arguments().size();
  const Stack given(stack->begin() + first, stack->end());
  const bool indexes = schema.name() == "aten::index" || schema.name() == "aten::_index_put_impl_";
  // The host needs the value, or the size of the result.
  bool is_wait = op.hasTag(at::Tag::data_dependent_output) || (!indexes && op.hasTag(at::Tag::dynamic_output_shape));
  auto generator = default_generator;
  std::vector<std::pair<Tensor, Tensor>> written;

  for (size_t at = 0; at < given.size(); ++at) {
    const auto& argument = schema.arguments()[at];
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool is_index = indexes && argument.name() == "indices";
    auto& value = (*stack)[first + at];
    if (value.isDevice()) value = c10::Device(at::kCPU);
    if (value.isGenerator()) generator = std::exchange(value, c10::IValue()).toGenerator();
    value = with_tensors_changed(value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      TORCH_CHECK(tensor.is_hpu() || is_index || (tensor.dim() == 0 && !is_written),
                  "Expected all tensors to be on the same device, but found at least two devices, hpu:0 and cpu! (",
                  schema.name(), ")");
      is_wait |= is_index && tensor.is_hpu() && tensor.scalar_type() == at::kBool;
      return is_written ? written.emplace_back(tensor, on_host(tensor)).second : on_host(tensor);
    });
  }
  waits += is_wait;
  {
    optional<DrawingFrom> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
    op.redispatchBoxed(ON_HOST, stack);
  }

  for (const auto& [tensor, alias] : written)
    if (alias.sizes() != tensor.sizes()) transfer(alias.clone(), resized(tensor, alias.sizes()), false);
  for (size_t at = 0; at < schema.returns().size(); ++at) {
    auto& value = (*stack)[first + at];
    const auto* aliases = schema.returns()[at].alias_info();
    TORCH_CHECK(!aliases || aliases->isWrite(), "the stand-in device lacks the view ", schema.name());
    if (!aliases) value = with_tensors_changed(value, on_device);
    for (size_t source = 0; aliases && source < given.size(); ++source)
      if (const auto* own = schema.arguments()[source].alias_info(); own && *own == *aliases) value = given[source];
  }
}

// What torch asks of any accelerator

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kHPU> {
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(DEVICE); }
  c10::Stream getNewStream(c10::Device, int) const override { return getStream(DEVICE); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(DEVICE); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const c10::DeviceIndex) const override { ++waits; }
  void synchronizeStream(const c10::Stream&) const override { ++waits; }
  void synchronizeEvent(void*) const override { ++waits; }
};
C10_REGISTER_GUARD_IMPL(HPU, Guard);

struct Hooks : at::HPUHooksInterface {
  void init() const override {}
  bool hasHPU() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<DeviceGenerator>(); }
};
// torch has looked its hooks up by the end of its import, and keeps what it found. So ours take that very place.
static_assert(sizeof(Hooks) == sizeof(at::HPUHooksInterface));
const auto hooks = new (const_cast<at::HPUHooksInterface*>(&at::detail::getHPUHooks())) Hooks;

Tensor as_strided(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides, optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, sizes, strides, offset);
}

Tensor view(const Tensor& tensor, IntArrayRef sizes) { return at::native::view(tensor, sizes); }

void record_stream(Tensor&, c10::Stream) {}

}  // namespace

TORCH_LIBRARY(stand_in, library) {
  library.def("default_generator", [] { return default_generator; });
}

TORCH_LIBRARY_IMPL(aten, HPU, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resized);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_part);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("_copy_from", transfer);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", as_strided);
  library.impl("view", view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  // For an unknown device torch would compose these of other kernels, or refuse them.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_kernel>());
}

TORCH_LIBRARY_IMPL(_, HPU, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_kernel>()); }

TORCH_LIBRARY_IMPL(_, AutocastHPU, library) { library.fallback(torch::CppFunction::makeFallthrough()); }
