// Reads and sets the tags of `checking/tags.py`. Whatever involves a checksum is left to Python.
#pragma once

#include <memory>
#include <vector>

#include "plan.h"
#include "runtime.h"
#include "small_vector.h"
#include "tensors.h"
#include "verdict.h"

namespace neuraltypes {

// A tensor's `Tag`, borrowed. It tests false if the tensor has none.
class Tag {
 public:
  enum Field { kType, kStamp, kCounts, kTime, kThread, kProofs, kFields };

  [[gnu::always_inline]] explicit Tag(PyObject* tensor) {
    PyObject* found = runtime->tag_attribute.of(tensor);
    if (found && USUALLY(Py_IS_TYPE(found, as_type(runtime->tag)) && Py_SIZE(found) == kFields))
      tuple_ = found;
  }

  explicit operator bool() const { return tuple_ != nullptr; }
  PyObject* operator[](Field field) const { return PyTuple_GET_ITEM(tuple_, field); }
  PyObject* type() const { return (*this)[kType]; }
  int64_t stamp() const { return as_int64((*this)[kStamp]); }
  bool counts() const { return (*this)[kCounts] == Py_True; }

 private:
  PyObject* tuple_ = nullptr;
};

// Tells whether the leaf is sure to take a tensor with this tag, which names another type than its own.
[[gnu::noinline]] Verdict accepts(const Head& head, PyObject* tensor, const Tag& tag);

// The stamp of each tensor that a call has come across, by address. Holding the tensors would keep them
// alive for longer than the unchecked function does.
class Seen {
 public:
  [[gnu::always_inline]] void add(PyObject* tensor, int64_t stamp) { sightings_.push_back({tensor, stamp}); }

  // Tells whether the tensor was last seen with this stamp.
  bool unchanged(PyObject* tensor, int64_t stamp) {
    if (RARELY(sightings_.size() > kFew)) return unchanged_among_many(tensor, stamp);
    return unchanged_by_search(tensor, stamp);
  }

  size_t size() const { return sightings_.size(); }
  void truncate(size_t size) {
    sightings_.truncate(size);
    index_.reset();
  }

  py::dict to_python() const;

 private:
  struct Sighting {
    PyObject* tensor;
    int64_t stamp;
  };
  // Past a few searches among more than a few sightings, a hash table of their positions plus one.
  struct Index {
    [[gnu::noinline]] explicit Index(size_t count) : buckets(count) {}
    [[gnu::noinline]] ~Index() {}

    std::vector<uint32_t> buckets;
    size_t hashed = 0;
  };
  static constexpr size_t kFew = 16;

  bool unchanged_by_search(PyObject* tensor, int64_t stamp) const {
    for (const Sighting* seen = sightings_.end(); seen != sightings_.begin();) {
      if ((--seen)->tensor == tensor) return seen->stamp == stamp;
    }
    return false;
  }
  [[gnu::noinline]] bool unchanged_among_many(PyObject* tensor, int64_t stamp);
  uint32_t& bucket(PyObject* tensor);

  size_t searches_ = 0;
  std::unique_ptr<Index> index_;
  SmallVector<Sighting, kFew> sightings_;
};

// Tags the outputs of one call. Its twin is `tag_outputs`.
class Tagger {
 public:
  Tagger(Seen& seen, uint64_t started);

  // `now` is the tensor's stamp. The caller and the result must each hold a reference to the tensor.
  [[gnu::always_inline]] void tag(const Head& head, PyObject* tensor, int64_t now) {
    // With no other holder it is no argument, even if a dropped one had its address.
    const bool is_argument = RARELY(Py_REFCNT(tensor) > 2) && seen_.unchanged(tensor, now);
    if (RARELY(is_argument || !is_exact_tensor(tensor) || Tag(tensor)))
      return tag_again(head, tensor, now, is_argument);
    tag_anew(head, tensor, now);
  }

 private:
  void tag_anew(const Head& head, PyObject* tensor, int64_t now);
  [[gnu::noinline]] void tag_again(const Head& head, PyObject* tensor, int64_t now, bool is_argument);
  bool is_from_this_call(const Tag& tag) const;

  Seen& seen_;
  const uint64_t started_;
  const py::object time_;
};

}  // namespace neuraltypes
