#include "tensors.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace neuraltypes {
namespace {

struct Names {
  py::object shape = interned("shape");
  py::object dtype = interned("dtype");
  // A subclass can answer for its sizes or its dtype through any of these.
  std::array<py::object, 5> hooks{shape, dtype, interned("__getattribute__"), interned("__torch_function__"),
                                  interned("__torch_dispatch__")};
};
const Names* names = nullptr;

template <typename Function>
void bind(Function*& function, py::handle address) {
  function = reinterpret_cast<Function*>(address.cast<uintptr_t>());
}

uint64_t mix(uint64_t hash, uint64_t word) { return (hash ^ (hash >> 29) ^ word) * 0x9E3779B97F4A7C15u + 1; }

uint64_t mix_element(uint64_t hash, const char* element, size_t width) {
  uint64_t words[2] = {};
  std::memcpy(words, element, std::min(width, sizeof words));
  return mix(mix(hash, words[0]), words[1]);
}

}  // namespace

Shim::Shim(const py::dict& found)
    : handle_offset(found["handle_offset"].cast<size_t>()),
      counter_offset(found["counter_offset"].cast<size_t>()),
      version_offset(found["version_offset"].cast<size_t>()),
      plain_vtable(found["plain_vtable"].cast<uintptr_t>()),
      cpu(found["cpu"].cast<int32_t>()) {
  bind(get_dim, found["get_dim"]);
  bind(get_sizes, found["get_sizes"]);
  bind(get_strides, found["get_strides"]);
  bind(get_dtype, found["get_dtype"]);
  bind(get_device_type, found["get_device_type"]);
  bind(get_data_ptr, found["get_data_ptr"]);
  bind(get_storage_offset, found["get_storage_offset"]);
  bind(get_storage_size, found["get_storage_size"]);
  for (const auto& [code, size] : py::dict(found["element_sizes"]))
    element_sizes.at(code.cast<size_t>()) = size.cast<uint8_t>();
}

void use_torch(const py::type& tensor, const py::type& parameter, const py::function& slow_stamp) {
  names = new Names;
  torch = {as_type(tensor.inc_ref()), as_type(parameter.inc_ref()), slow_stamp.inc_ref().ptr(), nullptr};
}

void use_shim(const std::optional<py::dict>& found) {
  static auto& shim = *new std::optional<Shim>;
  torch.shim = found ? &shim.emplace(*found) : nullptr;
}

bool is_parameter(PyObject* tensor) {
  if (is_exact_tensor(tensor)) return false;
  return checked(PyObject_IsInstance(tensor, reinterpret_cast<PyObject*>(torch.parameter)));
}

bool DirectTensor::overrides_nothing(PyTypeObject* cls) {
  return cls == torch.parameter ||
         std::all_of(names->hooks.begin(), names->hooks.end(), [cls](const py::object& name) {
           PyObject* found = class_attribute(cls, name.ptr());
           return found == class_attribute(torch.tensor, name.ptr()) ||
                  found == class_attribute(torch.parameter, name.ptr());
         });
}

int64_t DirectTensor::stamp_without_counter(PyObject* tensor) {
  const DirectTensor direct(tensor);
  if (direct && is_exact_tensor(tensor)) return direct.fingerprint();
  return owned(PyObject_CallOneArg(torch.slow_stamp, tensor)).cast<int64_t>();
}

// Stands in for the version that inference tensors lack: hashes the layout and three of the values.
int64_t DirectTensor::fingerprint() const {
  const Shim& shim = *torch.shim;
  const int64_t axes = rank();
  const int32_t code = dtype();
  int32_t device = 0;
  int64_t *sizes = nullptr, *strides = nullptr, offset = 0, bytes = 0;
  if (axes < 0 || code < 0 || shim.get_device_type(handle_, &device) || device != shim.cpu ||
      shim.get_sizes(handle_, &sizes) || shim.get_strides(handle_, &strides) ||
      shim.get_storage_offset(handle_, &offset) || shim.get_storage_size(handle_, &bytes)) {
    return kUnknownStamp;
  }
  uint64_t hash = 0;
  int64_t middle = 0, last = 0;
  for (int64_t axis = 0; axis < axes; ++axis) {
    if (sizes[axis] == 0 || strides[axis] < 0) return kUnknownStamp;
    hash = mix(mix(hash, static_cast<uint64_t>(sizes[axis])), static_cast<uint64_t>(strides[axis]));
    middle += sizes[axis] / 2 * strides[axis];
    last += (sizes[axis] - 1) * strides[axis];
  }
  // FSDP frees the storage under a live tensor, so the sizes do not prove that the values are there.
  const auto width = code < 64 ? int64_t{shim.element_sizes[static_cast<size_t>(code)]} : 0;
  void* data = nullptr;
  if (width == 0 || (offset + last + 1) * width > bytes || shim.get_data_ptr(handle_, &data) ||
      data == nullptr) {
    return kUnknownStamp;
  }
  for (const int64_t place : {int64_t{0}, middle, last}) {
    hash = mix_element(hash, static_cast<const char*>(data) + place * width, static_cast<size_t>(width));
  }
  return kUnknownStamp - 1 - static_cast<int64_t>(hash >> 4);
}

ShapeRead read_shape(PyObject* array, Shape& shape) {
  const py::object sizes = optional_attribute(array, names->shape.ptr());
  if (!sizes) return ShapeRead::absent;
  if (!PyTuple_Check(sizes.ptr())) return ShapeRead::not_plain_numbers;
  for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(sizes.ptr()); ++axis) {
    PyObject* size = PyTuple_GET_ITEM(sizes.ptr(), axis);
    int overflow = 0;
    if (PyLong_CheckExact(size)) shape.push_back(PyLong_AsLongLongAndOverflow(size, &overflow));
    if (!PyLong_CheckExact(size) || overflow) return ShapeRead::not_plain_numbers;
  }
  return ShapeRead::read;
}

py::object dtype_of(PyObject* array) { return optional_attribute(array, names->dtype.ptr()); }

}  // namespace neuraltypes
