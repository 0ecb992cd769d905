// Reads a tensor: every use of torch's internals. `torch_internals/shim.py` finds the addresses and offsets
// that make a direct read possible, and proves them on probe tensors.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "cpython.h"
#include "small_vector.h"

namespace neuraltypes {

using Shape = SmallVector<int64_t, 8>;

// The stamp of a tensor whose changes cannot be seen.
constexpr int64_t kUnknownStamp = -1;

// The functions of torch's stable C shim, which return 0 on success, and the layout of a tensor.
struct Shim {
  explicit Shim(const py::dict& found);

  int32_t (*get_dim)(const void*, int64_t*);
  int32_t (*get_sizes)(const void*, int64_t**);
  int32_t (*get_strides)(const void*, int64_t**);
  int32_t (*get_dtype)(const void*, int32_t*);
  int32_t (*get_device_type)(const void*, int32_t*);
  int32_t (*get_data_ptr)(const void*, void**);
  int32_t (*get_storage_offset)(const void*, int64_t*);
  int32_t (*get_storage_size)(const void*, int64_t*);
  std::array<uint8_t, 64> element_sizes{};  // By dtype. 0 for a rare one.
  size_t handle_offset;                     // In the Python object: the word that points to the TensorImpl.
  size_t counter_offset;                    // In the TensorImpl: the word that points to the version counter.
  size_t version_offset;                    // In the counter: the version.
  uintptr_t plain_vtable;  // That of TensorImpl itself. Sparse, nested and vmap tensors have others.
  int32_t cpu;
};

// Never destroyed: static destructors run after the interpreter has gone.
struct Torch {
  PyTypeObject* tensor;
  PyTypeObject* parameter;
  PyObject* slow_stamp;  // The Python function for the tensors that cannot be read directly.
  const Shim* shim;      // Null if every read goes through the public getters.
};
inline Torch torch{};

void use_torch(const py::type& tensor, const py::type& parameter, const py::function& slow_stamp);
void use_shim(const std::optional<py::dict>& found);

inline bool is_exact_tensor(PyObject* value) { return Py_IS_TYPE(value, torch.tensor); }

inline bool is_tensor(PyObject* value) {
  // Every tensor class has a metaclass, which rules most other values out in one step.
  return is_exact_tensor(value) ||
         (!PyType_CheckExact(Py_TYPE(value)) && PyType_IsSubtype(Py_TYPE(value), torch.tensor));
}

bool is_parameter(PyObject* tensor);

// Borrows `tensor.__dict__`, or returns null.
[[gnu::always_inline]] inline PyObject* dict_of(PyObject* tensor) {
  static DictPlace place;
  return is_exact_tensor(tensor) ? place.of(tensor) : existing_dict(tensor);
}

// A tensor that is read through the shim. It tests false if the tensor must use the public getters.
class DirectTensor {
 public:
  [[gnu::always_inline]] explicit DirectTensor(PyObject* tensor) : tensor_(tensor) {
    if (torch.shim == nullptr) return;
    const char* handle = reinterpret_cast<const char*>(tensor) + torch.shim->handle_offset;
    const char* impl = word<const char*>(handle);
    if (impl == nullptr || word<uintptr_t>(impl) != torch.shim->plain_vtable) return;
    counter_ = word<const char*>(impl + torch.shim->counter_offset);
    if (is_exact_tensor(tensor) || overrides_nothing(Py_TYPE(tensor))) handle_ = handle;
  }

  explicit operator bool() const { return handle_ != nullptr; }

  // Each of these returns a negative number, or false, if torch refuses.
  int64_t rank() const {
    int64_t rank = 0;
    return torch.shim->get_dim(handle_, &rank) ? -1 : rank;
  }
  int32_t dtype() const {
    int32_t code = 0;
    return torch.shim->get_dtype(handle_, &code) ? -1 : code;
  }
  // Borrows from the tensor, which any Python code that runs could resize.
  bool sizes(int64_t*& sizes) const { return torch.shim->get_sizes(handle_, &sizes) == 0; }

  // Returns a number that changes when the tensor is changed in place.
  int64_t stamp() const {
    return counter_ ? word<uint32_t>(counter_ + torch.shim->version_offset) : stamp_without_counter(tensor_);
  }

 private:
  template <typename T>
  static T word(const char* address) {
    return *reinterpret_cast<const T*>(address);
  }

  [[gnu::noinline]] static bool overrides_nothing(PyTypeObject* cls);
  [[gnu::noinline]] static int64_t stamp_without_counter(PyObject* tensor);
  int64_t fingerprint() const;

  PyObject* tensor_;
  const char* handle_ = nullptr;
  const char* counter_ = nullptr;  // Null for an inference tensor.
};

inline int64_t stamp_of(PyObject* tensor) { return DirectTensor(tensor).stamp(); }

// Reads `array.shape`, for any class of array.
enum class ShapeRead { read, absent, not_plain_numbers };
ShapeRead read_shape(PyObject* array, Shape& shape);

// Returns `array.dtype`, or a null object if there is none.
py::object dtype_of(PyObject* array);

}  // namespace neuraltypes
