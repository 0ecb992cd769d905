#include "tensors.h"

#include <array>

namespace neuraltypes {
namespace {

struct TensorNames {
  py::object shape = interned("shape");
  py::object dtype = interned("dtype");
  py::object is_param = interned("_is_param");
  // A subclass can answer for its sizes or its dtype through any of these. One that does so through
  // `__torch_dispatch__` has the flags `Layout::custom_sizes`.
  std::array<py::object, 4> hooks{shape, dtype, interned("__getattribute__"), interned("__torch_function__")};
};
const TensorNames* tensor_names = nullptr;

}  // namespace

void use_torch(const py::type& tensor, const py::type& parameter, const py::function& slow_stamp) {
  tensor_names = new TensorNames;
  torch = {as_type(tensor.inc_ref()), as_type(parameter.inc_ref()), slow_stamp.inc_ref().ptr(), {}};
}

void use_layout(const std::optional<py::dict>& found) {
  torch.layout = {};
  if (!found) return;
  const auto number = [&](const char* name) { return (*found)[name].cast<uint16_t>(); };
  torch.layout = {(*found)["plain_vtable"].cast<uintptr_t>(),
                  (*found)["custom_sizes"].cast<uint64_t>(),
                  number("impl_offset"),
                  number("counter_offset"),
                  number("version_offset"),
                  number("rank_offset"),
                  number("inline_rank"),
                  number("dtype_offset")};
}

bool is_parameter(PyObject* tensor) {
  if (PyType_IsSubtype(Py_TYPE(tensor), torch.parameter)) return true;
  // `isinstance` would run Python code to read this mark, which `Parameter` puts on a subclass's instance.
  const py::object mark = optional_attribute(tensor, tensor_names->is_param.ptr());
  return mark && checked(PyObject_IsTrue(mark.ptr()));
}

bool DirectTensor::overrides_nothing(PyTypeObject* cls) {
  static unsigned passed = 0;  // The version of the latest class that did.
  if (cls == torch.parameter || (passed != 0 && class_version(cls) == passed)) return true;
  for (const py::object& name : tensor_names->hooks) {
    PyObject* found = class_attribute(cls, name.ptr());
    if (found != class_attribute(torch.tensor, name.ptr()) &&
        found != class_attribute(torch.parameter, name.ptr())) {
      return false;
    }
  }
  passed = class_version(cls);
  return true;
}

int64_t DirectTensor::stamp_without_counter(PyObject* tensor) {
  return owned(PyObject_CallOneArg(torch.slow_stamp, tensor)).cast<int64_t>();
}

ShapeRead read_shape(PyObject* array, Shape& shape) {
  const py::object sizes = optional_attribute(array, tensor_names->shape.ptr());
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

py::object dtype_of(PyObject* array) { return optional_attribute(array, tensor_names->dtype.ptr()); }

}  // namespace neuraltypes
