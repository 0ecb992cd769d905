// Reads a tensor: every use of torch's internals. `torch_internals/tensor_fields.py` finds the offsets that
// make a direct read possible, and proves them on probe tensors.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>

#include "branches.h"
#include "cpython.h"
#include "small_vector.h"
#include "trails.h"

namespace neuraltypes {

using Shape = SmallVector<int64_t, 8>;

// The stamp of a tensor whose changes cannot be seen.
constexpr int64_t kUnknownStamp = -1;

// Where the fields of a tensor are. Offsets count from the start of the TensorImpl, unless they say
// otherwise.
struct Layout {
  uintptr_t plain_vtable;  // That of TensorImpl itself. Sparse, nested and vmap tensors have others.
  uint64_t custom_sizes;   // Flags in the word of the dtype: the sizes are symbolic, or Python gives them.
  uint16_t impl_offset;    // In the Python object: the pointer to the TensorImpl. 0 if nothing is known.
  uint16_t counter_offset;
  uint16_t version_offset;  // In the version counter.
  uint16_t rank_offset;     // The sizes follow, or a pointer to them if there are more than `inline_rank`.
  uint16_t inline_rank;
  uint16_t dtype_offset;
};

// One cache line. Never destroyed: static destructors run after the interpreter has gone.
struct alignas(64) Torch {
  PyTypeObject* tensor;
  PyTypeObject* parameter;
  PyObject* slow_stamp;  // The Python function for the tensors that cannot be read directly.
  Layout layout;
};
inline Torch torch{};

void use_torch(const py::type& tensor, const py::type& parameter, const py::function& slow_stamp);
void use_layout(const std::optional<py::dict>& found);

inline bool is_exact_tensor(PyObject* value) { return Py_IS_TYPE(value, torch.tensor); }

inline bool is_tensor(PyObject* value) {
  // Every tensor class has a metaclass, which rules most other values out in one step.
  return is_exact_tensor(value) ||
         (!PyType_CheckExact(Py_TYPE(value)) && PyType_IsSubtype(Py_TYPE(value), torch.tensor));
}

bool is_parameter(PyObject* tensor);

// A tensor whose fields are read directly. It tests false if the tensor must use the public getters.
class DirectTensor {
 public:
  [[gnu::always_inline]] explicit DirectTensor(PyObject* tensor) : tensor_(tensor) {
    const Layout& layout = torch.layout;
    if (RARELY(layout.impl_offset == 0)) return;
    const char* impl = field<const char*>(reinterpret_cast<const char*>(tensor) + layout.impl_offset);
    if (RARELY(impl == nullptr || field<uintptr_t>(impl) != layout.plain_vtable)) return;
    counter_ = field<const char*>(impl + layout.counter_offset);
    if (RARELY(field<uint64_t>(impl + layout.dtype_offset) & layout.custom_sizes)) return;
    if (USUALLY(is_exact_tensor(tensor)) || overrides_nothing(Py_TYPE(tensor))) impl_ = impl;
  }

  explicit operator bool() const { return impl_ != nullptr; }

  int64_t rank() const { return field<int64_t>(impl_ + torch.layout.rank_offset); }

  // Returns a small number that differs between dtypes.
  int32_t dtype() const { return field<uint16_t>(impl_ + torch.layout.dtype_offset); }

  // Borrows from the tensor, which any Python code that runs could resize.
  [[gnu::always_inline]] const int64_t* sizes() const {
    const char* after_rank = impl_ + torch.layout.rank_offset + sizeof(int64_t);
    return USUALLY(rank() <= torch.layout.inline_rank) ? reinterpret_cast<const int64_t*>(after_rank)
                                                       : field<const int64_t*>(after_rank);
  }

  // Returns a number that changes when the tensor is changed in place.
  int64_t stamp() const {
    if (USUALLY(counter_)) return field<uint32_t>(counter_ + torch.layout.version_offset);
    return impl_ ? kUnknownStamp : stamp_without_counter(tensor_);
  }

 private:
  template <typename T>
  static T field(const char* address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
  }

  [[gnu::noinline]] static bool overrides_nothing(PyTypeObject* cls);
  [[gnu::noinline]] static int64_t stamp_without_counter(PyObject* tensor);

  PyObject* tensor_;
  const char* impl_ = nullptr;
  const char* counter_ = nullptr;  // Null for an inference tensor.
};

// Asks for the lines that a `DirectTensor` of this value would read.
[[gnu::always_inline]] inline void prefetch_fields(PyObject* value) {
  if (!is_exact_tensor(value)) return;
  const Layout& layout = torch.layout;
  uintptr_t impl;  // A number, since it may be null. Before any offset is known, it is no address at all.
  std::memcpy(&impl, reinterpret_cast<const char*>(value) + layout.impl_offset, sizeof impl);
  for (const uint16_t offset : {uint16_t{0}, layout.rank_offset, layout.dtype_offset})
    prefetch(reinterpret_cast<const void*>(impl + offset));
}

inline int64_t stamp_of(PyObject* tensor) { return DirectTensor(tensor).stamp(); }

// Reads `array.shape`, for any class of array.
enum class ShapeRead { read, absent, not_plain_numbers };
ShapeRead read_shape(PyObject* array, Shape& shape);

// Returns `array.dtype`, or a null object if there is none.
py::object dtype_of(PyObject* array);

}  // namespace neuraltypes
