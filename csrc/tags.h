// Reads and sets the tags of `checking/tags.py`.
#pragma once

#include <vector>

#include "plan.h"
#include "runtime.h"
#include "small_vector.h"
#include "tensors.h"

namespace neuraltypes {

// A tensor's `Tag`, borrowed. It tests false if the tensor has none.
class Tag {
 public:
  [[gnu::always_inline]] explicit Tag(PyObject* tensor) {
    PyObject* dict = dict_of(tensor);
    if (dict && PyDict_GET_SIZE(dict)) tuple_ = find(dict);
  }

  explicit operator bool() const { return tuple_ != nullptr; }
  PyObject* ptr() const { return tuple_; }
  PyObject* type() const { return PyTuple_GET_ITEM(tuple_, 0); }
  int64_t stamp() const { return py::handle(PyTuple_GET_ITEM(tuple_, 1)).cast<int64_t>(); }
  bool counts() const { return PyTuple_GET_ITEM(tuple_, 2) == Py_True; }

 private:
  static PyObject* find(PyObject* dict) {
    // The tag is nearly always the only entry, and reading that costs half of a lookup.
    Py_ssize_t position = 0;
    PyObject *key = nullptr, *found = nullptr;
    if (PyDict_Next(dict, &position, &key, &found) && key != runtime->tag_key.ptr()) {
      found = PyDict_GetItemWithError(dict, runtime->tag_key.ptr());
    }
    return found && Py_IS_TYPE(found, as_type(runtime->tag)) && PyTuple_GET_SIZE(found) == 3 ? found
                                                                                             : nullptr;
  }

  PyObject* tuple_ = nullptr;
};

// Tells whether `leaf` takes a tensor with this tag, which names another type than its own.
bool accepts(const Leaf& leaf, PyObject* tensor, const Tag& tag);

// The stamp of each tensor that a call has come across, by address. Holding the tensors would keep them
// alive for longer than the unchecked function does.
class Seen {
 public:
  void add(PyObject* tensor, int64_t stamp) { sightings_.push_back({tensor, stamp}); }

  // Tells whether the tensor was last seen with this stamp.
  bool unchanged(PyObject* tensor, int64_t stamp);

  py::dict to_python() const;

 private:
  struct Sighting {
    PyObject* tensor;
    int64_t stamp;
  };
  static constexpr size_t kFew = 16;

  uint32_t& bucket(PyObject* tensor);

  SmallVector<Sighting, kFew> sightings_;
  // Past a few searches among more than a few sightings, a hash table of their positions plus one.
  std::vector<uint32_t> buckets_;
  size_t hashed_ = 0, searches_ = 0;
};

// The twin of `tag_output` in `checking/tags.py`. Returns the tensor's stamp.
int64_t tag_output(const Leaf& leaf, PyObject* tensor, Seen& seen, bool older);

}  // namespace neuraltypes
