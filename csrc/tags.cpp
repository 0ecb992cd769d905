#include "tags.h"

namespace neuraltypes {
namespace {

using Fields = std::array<PyObject*, Tag::kFields>;

// The interpreter calls this constructor all the time, so its code is in the caches when the others' is not.
[[gnu::always_inline]] inline py::object as_int(int64_t number) {
  static_assert(sizeof(Py_ssize_t) == sizeof number);
  return owned(PyLong_FromSsize_t(number));
}

// What `tuple.__new__(Tag, fields)` does. Calling the class would run Python code.
py::object new_tag(const Fields& fields) {
  PyTypeObject* cls = as_type(runtime->tag);
  py::object tag = owned(cls->tp_alloc(cls, Tag::kFields));
  for (size_t index = 0; index < fields.size(); ++index) {
    PyTuple_SET_ITEM(tag.ptr(), static_cast<Py_ssize_t>(index), Py_NewRef(fields[index]));
  }
  return tag;
}

// Changes a number in a tag that nobody else holds, as `zip` does with its tuple.
[[gnu::always_inline]] inline void replace(PyObject* tag, Tag::Field field, PyObject* number) {
  PyObject* old = PyTuple_GET_ITEM(tag, field);
  if (old == number) return;
  PyTuple_SET_ITEM(tag, field, Py_NewRef(number));
  Py_DECREF(old);
}

[[gnu::always_inline]] inline void set_tag(PyObject* tensor, py::handle tag) {
  runtime->tag_attribute.set(tensor, tag.ptr());
}

// Borrows `threading.get_ident()` until Python code runs. It is one object while the thread stays the same.
[[gnu::always_inline]] inline PyObject* this_thread() {
  static unsigned long last = 0;
  static PyObject* number = nullptr;
  if (const unsigned long thread = PyThreadState_Get()->thread_id; RARELY(thread != last || !number)) {
    Py_XSETREF(number, owned(PyLong_FromUnsignedLong(thread)).release().ptr());
    last = thread;
  }
  return number;
}

// Asks `question(head.type, type)`, unless it has said yes before.
bool says_yes(const py::object& question, Passed& known, const Head& head, const py::object& type) {
  if (known.has(type.ptr())) return true;
  if (!py::bool_(question(py::handle(head.type), type))) return false;
  known.add(type.ptr());
  return true;
}

}  // namespace

Verdict accepts(const Head& head, PyObject* tensor, const Tag& tag) {
  Passed& accepted = head.leaf->array.accepted_types;
  if (accepted.has(tag.type()) || !tag.counts() || !runtime->is_on(runtime->semantic_checks))
    return Verdict::passes;
  const py::object type = held(tag.type()), alive = held(tensor);
  const int64_t stamp = tag.stamp();
  const bool has_proofs = checked(PyObject_IsTrue(tag[Tag::kProofs]));
  if ((stamp == kUnknownStamp && !has_proofs) || stamp != stamp_of(tensor)) return Verdict::passes;
  if (says_yes(runtime->accepts, accepted, head, type)) return Verdict::passes;
  return py::bool_(runtime->is_live(py::handle(tensor))) ? Verdict::fails : Verdict::passes;
}

Tagger::Tagger(Seen& seen, uint64_t started)
    : seen_(seen), started_(started), time_(as_int(static_cast<int64_t>(++runtime->clock))) {}

void Tagger::tag_anew(const Head& head, PyObject* tensor, int64_t now) {
  PyObject* last = head.last_tag.ptr();
  const bool has_stamp = USUALLY(last && as_int64(PyTuple_GET_ITEM(last, Tag::kStamp)) == now);
  if (has_stamp && Py_REFCNT(last) == 1) {
    replace(last, Tag::kTime, time_.ptr());
    replace(last, Tag::kThread, this_thread());
  } else if (!has_stamp || PyTuple_GET_ITEM(last, Tag::kTime) != time_.ptr()) {
    head.last_tag =
        new_tag({head.type, as_int(now).ptr(), Py_True, time_.ptr(), this_thread(), py::tuple().ptr()});
  }
  set_tag(tensor, head.last_tag);
}

void Tagger::tag_again(const Head& head, PyObject* tensor, int64_t now, bool is_argument) {
  // Other code already holds an argument, a parameter, or a tensor that was tagged outside this call.
  bool passed_through = is_argument || (!is_exact_tensor(tensor) && is_parameter(tensor));
  const Tag tag(tensor);
  const bool live = tag && tag.stamp() == now;
  if (live && tag.counts() && tag.type() == head.type) return;
  passed_through = passed_through || (live && !is_from_this_call(tag));
  if (!passed_through) return tag_anew(head, tensor, now);

  // The other holders still use it as its old type, so both are right, unless the new one is more general.
  if (!live) {
    const py::object stamp = as_int(now);
    return set_tag(
        tensor, new_tag({head.type, stamp.ptr(), Py_False, time_.ptr(), this_thread(), py::tuple().ptr()}));
  }
  PyObject* shown = now == kUnknownStamp ? head.type : tag.type();
  if (!tag.counts() && shown == tag.type()) return;
  Passed& kept = head.leaf->array.kept_types;
  if (tag.counts() && kept.has(tag.type())) return;
  const py::object type = held(tag.type());
  const bool counts = tag.counts();
  py::object disarmed =
      new_tag({shown, tag[Tag::kStamp], Py_False, tag[Tag::kTime], tag[Tag::kThread], tag[Tag::kProofs]});
  if (!counts || !says_yes(runtime->says_no_more, kept, head, type)) set_tag(tensor, disarmed);
}

bool Tagger::is_from_this_call(const Tag& tag) const {
  return static_cast<uint64_t>(as_int64(tag[Tag::kTime])) > started_ &&
         held(this_thread()).equal(py::handle(tag[Tag::kThread]));
}

bool Seen::unchanged_among_many(PyObject* tensor, int64_t stamp) {
  if (++searches_ <= kFew / 4) return unchanged_by_search(tensor, stamp);
  if (!index_ || index_->buckets.size() < 2 * sightings_.size()) {
    size_t count = kFew;
    while (count < 4 * sightings_.size()) count *= 2;
    index_ = std::make_unique<Index>(count);
  }
  for (size_t& hashed = index_->hashed; hashed < sightings_.size(); ++hashed) {
    bucket(sightings_[hashed].tensor) = static_cast<uint32_t>(hashed + 1);
  }
  const uint32_t found = bucket(tensor);
  return found != 0 && sightings_[found - 1].stamp == stamp;
}

uint32_t& Seen::bucket(PyObject* tensor) {
  std::vector<uint32_t>& buckets = index_->buckets;
  for (uint64_t place = (reinterpret_cast<uintptr_t>(tensor) * uint64_t{0x9E3779B97F4A7C15}) >> 32;;
       ++place) {
    uint32_t& found = buckets[place & (buckets.size() - 1)];
    if (found == 0 || sightings_[found - 1].tensor == tensor) return found;
  }
}

py::dict Seen::to_python() const {
  py::dict result;
  for (const Sighting& seen : sightings_) result[owned(PyLong_FromVoidPtr(seen.tensor))] = seen.stamp;
  return result;
}

}  // namespace neuraltypes
