#include "tags.h"

namespace neuraltypes {
namespace {

py::object new_tag(py::object type, int64_t stamp, bool counts) {
  py::object number = owned(PyLong_FromLongLong(stamp));
  // What `tuple.__new__(Tag, ...)` does. Calling the class would run Python code.
  PyTypeObject* cls = as_type(runtime->tag);
  py::object tag = owned(cls->tp_alloc(cls, 3));
  PyTuple_SET_ITEM(tag.ptr(), 0, type.release().ptr());
  PyTuple_SET_ITEM(tag.ptr(), 1, number.release().ptr());
  PyTuple_SET_ITEM(tag.ptr(), 2, py::bool_(counts).release().ptr());
  return tag;
}

py::object tag_for(const Leaf& leaf, int64_t stamp) {
  if (!leaf.last_tag || leaf.last_stamp != stamp) {
    py::object tag = new_tag(held(leaf.type), stamp, true);
    std::swap(leaf.last_tag, tag);
    leaf.last_stamp = stamp;
  }
  return leaf.last_tag;
}

void set_tag(PyObject* tensor, const py::object& tag) {
  const py::object dict = owned(PyObject_GenericGetDict(tensor, nullptr));
  checked(PyDict_SetItem(dict.ptr(), runtime->tag_key.ptr(), tag.ptr()));
}

}  // namespace

bool accepts(const Leaf& leaf, PyObject* tensor, const Tag& tag) {
  if (leaf.passed_types.has(tag.type()) || !tag.counts()) return true;
  const py::object type = held(tag.type());
  const int64_t stamp = tag.stamp();
  if (stamp == kUnknownStamp || stamp != stamp_of(tensor)) return true;
  if (!py::bool_(runtime->accepts(py::handle(leaf.type), type))) return false;
  leaf.passed_types.add(type.ptr());
  return true;
}

int64_t tag_output(const Leaf& leaf, PyObject* tensor, Seen& seen, bool older) {
  // With no holder but the result and the walk, it is no input, even if a dropped one had its address.
  const bool shared = Py_REFCNT(tensor) > 2;
  const int64_t now = stamp_of(tensor);
  const Tag tag(tensor);
  const bool live = tag && (tag.ptr() == leaf.last_tag.ptr() ? leaf.last_stamp : tag.stamp()) == now;
  const bool counts = live && tag.counts();
  if (counts && tag.type() == leaf.type) return now;
  py::object kept_type = held(live ? tag.type() : leaf.type);
  if (!(live && older) && !(shared && seen.unchanged(tensor, now)) && !is_parameter(tensor)) {
    set_tag(tensor, tag_for(leaf, now));
    ++runtime->clock;
  } else if (counts || !live) {
    // Others hold this very tensor under its old type, so now either type is right.
    set_tag(tensor, new_tag(std::move(kept_type), now, false));
  }
  return now;
}

bool Seen::unchanged(PyObject* tensor, int64_t stamp) {
  if (sightings_.size() <= kFew || ++searches_ <= kFew / 4) {
    for (size_t index = sightings_.size(); index > 0; --index) {
      if (sightings_[index - 1].tensor == tensor) return sightings_[index - 1].stamp == stamp;
    }
    return false;
  }
  if (buckets_.size() < 2 * sightings_.size()) {
    size_t count = kFew;
    while (count < 4 * sightings_.size()) count *= 2;
    buckets_.assign(count, 0);
    hashed_ = 0;
  }
  for (; hashed_ < sightings_.size(); ++hashed_) {
    bucket(sightings_[hashed_].tensor) = static_cast<uint32_t>(hashed_ + 1);
  }
  const uint32_t found = bucket(tensor);
  return found != 0 && sightings_[found - 1].stamp == stamp;
}

uint32_t& Seen::bucket(PyObject* tensor) {
  for (uint64_t place = (reinterpret_cast<uintptr_t>(tensor) * uint64_t{0x9E3779B97F4A7C15}) >> 32;;
       ++place) {
    uint32_t& found = buckets_[place & (buckets_.size() - 1)];
    if (found == 0 || sightings_[found - 1].tensor == tensor) return found;
  }
}

py::dict Seen::to_python() const {
  py::dict result;
  for (const Sighting& seen : sightings_) result[owned(PyLong_FromVoidPtr(seen.tensor))] = seen.stamp;
  return result;
}

}  // namespace neuraltypes
