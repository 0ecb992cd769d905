#include "sizes.h"

#include <cmath>
#include <limits>

#include "records.h"
#include "runtime.h"

namespace neuraltypes {
namespace {

// Below 2**53 arithmetic on doubles agrees with Python's, on ints and floats alike. Anything beyond
// that, or that Python would refuse, comes out as a value that fails `is_exact`, and Python decides.
constexpr double kExactBelow = 9007199254740992.0;
constexpr double kUnsure = std::numeric_limits<double>::infinity();
constexpr int64_t kMaxExponent = 64;

bool is_exact(double number) { return std::abs(number) < kExactBelow; }

double power(int64_t base, int64_t exponent) {
  if (exponent < 0 || exponent > kMaxExponent) return kUnsure;
  double result = 1;
  for (; exponent > 0 && is_exact(result); --exponent) result *= static_cast<double>(base);
  return result;
}

double apply_to_whole(Formula::Kind kind, int64_t left, int64_t right) {
  if (kind == Formula::power) return power(left, right);
  if (right == 0) return kUnsure;
  // C++ rounds a quotient towards zero, and Python rounds it down.
  const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
  const int64_t quotient = left / right - rounded_up;
  return static_cast<double>(kind == Formula::floor_divide ? quotient : left - quotient * right);
}

double apply(Formula::Kind kind, double left, double right) {
  switch (kind) {
    case Formula::add:
      return left + right;
    case Formula::subtract:
      return left - right;
    case Formula::multiply:
      return left * right;
    case Formula::divide:
      return right == 0 ? kUnsure : left / right;
    case Formula::min:
      return std::min(left, right);
    case Formula::max:
      return std::max(left, right);
    default:
      const auto whole_left = static_cast<int64_t>(left), whole_right = static_cast<int64_t>(right);
      const bool whole = static_cast<double>(whole_left) == left && static_cast<double>(whole_right) == right;
      return whole ? apply_to_whole(kind, whole_left, whole_right) : kUnsure;
  }
}

}  // namespace

Verdict Sizes::match(const Leaf& leaf, const int64_t* sizes, size_t rank, PyObject* port) {
  for (const Dim& dim : leaf.sized) {
    const int64_t size = (dim.axis < 0 ? sizes + rank : sizes)[dim.axis];
    if (dim.broadcast && size == 1) continue;
    const Verdict verdict =
        dim.slot ? passes_if(match_name(*dim.slot, size, port)) : match_formula(dim.formula, size);
    if (verdict != Verdict::passes) return verdict;
  }
  const auto& run = leaf.run;
  return passes_if(!run || match_run(*run, sizes + run->before, rank - run->before - run->after, port));
}

// Runs

// Broadcasts the two runs together. Each must equal the outcome unless it has a `#`.
bool Sizes::match_run(const Run& run, const int64_t* sizes, size_t length, PyObject* port) {
  if (!is_bound(run.slot)) {
    bind_run(run.slot, sizes, length, port, run.broadcast);
    return true;
  }
  const int64_t *old = run_entry(run.slot), *old_sizes = old + kSizes;
  const auto old_length = static_cast<size_t>(old[kLength]);
  const bool old_broadcast = old[kBroadcast];
  const bool equal = std::equal(sizes, sizes + length, old_sizes, old_sizes + old_length);
  if (equal && (run.broadcast || !old_broadcast)) return true;
  if ((length < old_length && !run.broadcast) || (length > old_length && !old_broadcast)) return false;

  Shape merged;
  for (size_t from_end = std::max(length, old_length); from_end > 0; --from_end) {
    const int64_t size = from_end <= length ? sizes[length - from_end] : 1;
    const int64_t old_size = from_end <= old_length ? old_sizes[old_length - from_end] : 1;
    if (size != old_size && !(run.broadcast && size == 1) && !(old_broadcast && old_size == 1)) return false;
    merged.push_back(size == 1 ? old_size : size);
  }
  if (old_broadcast) bind_run(run.slot, merged.begin(), merged.size(), slots_[run.slot].port, run.broadcast);
  return true;
}

void Sizes::bind_run(size_t slot, const int64_t* sizes, size_t length, PyObject* port, bool broadcast) {
  Shape& runs = extras().runs;
  const int64_t earlier = is_bound(slot) ? slots_[slot].size : -1;
  bind(slot, {static_cast<int64_t>(runs.size()), port});
  for (const int64_t number : {static_cast<int64_t>(length), int64_t{broadcast}, earlier})
    runs.push_back(number);
  for (size_t axis = 0; axis < length; ++axis) runs.push_back(sizes[axis]);
}

void Sizes::undo_extras(const Mark& mark) {
  for (size_t slot = 0; slot < plan_.size_names.size(); ++slot) {
    if (!(mark.bound & plan_.runs & slot_bit(slot))) continue;
    while (slots_[slot].size >= static_cast<int64_t>(mark.runs))
      slots_[slot].size = run_entry(slot)[kEarlierEntry];
  }
  extras_->runs.truncate(mark.runs);
  extras_->waiting.truncate(mark.waiting);
}

// Formulas

Verdict Sizes::match_formula(const Formula& formula, int64_t size) {
  double wanted = 0;
  const Outcome outcome = evaluate(formula, wanted);
  if (outcome == Outcome::unsure) return Verdict::unsure;
  if (outcome == Outcome::unbound) extras().waiting.push_back({&formula, size});
  return passes_if(outcome != Outcome::known || static_cast<double>(size) == wanted);
}

// A name that is unbound at the last chance belongs to an absent value. Before that, it may yet be bound.
Verdict Sizes::check_waiting(size_t first, bool is_last_chance) {
  const size_t last = waiting();
  for (size_t index = first; index < last; ++index) {
    const Waiting axis = extras_->waiting[index];
    const Verdict verdict = match_formula(*axis.formula, axis.size);
    if (verdict != Verdict::passes) return verdict;
  }
  const bool still_waiting = waiting() > last;
  extras_->waiting.truncate(first);
  return still_waiting && !is_last_chance ? Verdict::unsure : Verdict::passes;
}

Sizes::Outcome Sizes::evaluate(const Formula& formula, double& result) const {
  if (formula.kind == Formula::number) {
    result = formula.value;
  } else if (formula.kind == Formula::name) {
    if (!is_bound(formula.slot)) return Outcome::unbound;
    result = static_cast<double>(slots_[formula.slot].size);
  } else if (formula.kind == Formula::lookup) {
    if (const Outcome outcome = look_up(formula, result); outcome != Outcome::known) return outcome;
  } else {
    double values[2];
    for (size_t side = 0; side < 2; ++side) {
      const Outcome outcome = evaluate(formula.operands[side], values[side]);
      if (outcome != Outcome::known) return outcome;
    }
    result = apply(formula.kind, values[0], values[1]);
  }
  return is_exact(result) ? Outcome::known : Outcome::unsure;
}

Sizes::Outcome Sizes::look_up(const Formula& formula, double& result) const {
  SmallVector<py::object, 4> holders;
  SmallVector<PyObject*, 4> values;
  for (PyObject* name : formula.arguments) {
    py::object value = looked_up(name);
    if (!value) return record_ ? Outcome::unreadable : Outcome::unsure;
    values.push_back(value.ptr());
    holders.push_back(std::move(value));
  }
  py::object number = owned(PyObject_Vectorcall(formula.function, values.begin(), values.size(), nullptr));
  if (PyFloat_CheckExact(number.ptr())) {
    result = PyFloat_AS_DOUBLE(number.ptr());
    return Outcome::known;
  }
  if (!PyLong_CheckExact(number.ptr())) {
    if (is_tensor(number.ptr())) return Outcome::unreadable;  // To read its value would wait for its device.
    // To ask a symbolic size for its value would fix it at that value.
    if (py::isinstance(number, runtime->sym_int)) return Outcome::unsure;
    number = owned(PyNumber_Index(number.ptr()));
  }
  int overflow = 0;
  result = static_cast<double>(PyLong_AsLongLongAndOverflow(number.ptr(), &overflow));
  return overflow ? Outcome::unsure : Outcome::known;
}

// Returns the field of the record, or else the argument of the call, or else a null object.
py::object Sizes::looked_up(PyObject* name) const {
  if (record_) {
    py::object part =
        runtime->mapping.has(record_) ? NamedParts(record_, true)[name] : optional_attribute(record_, name);
    if (part) return part;
  }
  for (const Port& port : caller_.inputs) {
    if (port.name != name) continue;
    PyObject* given = port.argument(arguments_);
    return held(given || port.default_value == runtime->absent.ptr() ? given : port.default_value);
  }
  return {};
}

// Further values

PyObject* Sizes::name_of(size_t slot) const {
  const size_t planned = plan_.size_names.size();
  return slot < planned ? plan_.size_names[slot] : extras_->names[slot - planned].ptr();
}

// Returns `count()` for a name that has no slot.
size_t Sizes::slot_of(PyObject* name) const {
  size_t slot = 0;
  while (slot < count() && name_of(slot) != name) ++slot;
  return slot;
}

void Sizes::copy(const Sizes& from, size_t from_slot, size_t slot, bool is_a_run) {
  const Bound& bound = from.slots_[from_slot];
  if (!is_a_run) return bind(slot, bound);
  const int64_t* entry = from.run_entry(from_slot);
  bind_run(slot, entry + kSizes, static_cast<size_t>(entry[kLength]), bound.port, entry[kBroadcast]);
}

void Sizes::borrow_from(const Sizes& call) {
  for (size_t slot = 0; slot < plan_.size_names.size(); ++slot) {
    const size_t theirs = call.slot_of(plan_.size_names[slot]);
    if (theirs < call.count() && call.is_bound(theirs)) copy(call, theirs, slot, plan_.runs & slot_bit(slot));
  }
}

bool Sizes::give_to(Sizes& call) const {
  if (call.count() + plan_.size_names.size() > kMaxSlots) return false;
  for (size_t slot = 0; slot < plan_.size_names.size(); ++slot) {
    if (!is_bound(slot)) continue;
    const size_t theirs = call.slot_of(plan_.size_names[slot]);
    if (theirs == call.count()) call.extras().names.push_back(held(plan_.size_names[slot]));
    const bool is_a_run = plan_.runs & slot_bit(slot);
    if (!call.is_bound(theirs)) {
      call.extras().ports.push_back(held(slots_[slot].port));
    } else if (!is_a_run || !call.run_entry(theirs)[kBroadcast]) {
      continue;  // Only a run that broadcasts can have changed.
    }
    call.copy(*this, slot, theirs, is_a_run);
  }
  return true;
}

py::dict Sizes::to_python() const {
  py::dict result;
  for (size_t slot = 0; slot < count(); ++slot) {
    if (!is_bound(slot)) continue;
    const auto [size, port] = slots_[slot];
    if (!is_run(slot)) {
      result[name_of(slot)] = py::make_tuple(size, held(port), false);
      continue;
    }
    const int64_t* entry = run_entry(slot);
    py::tuple run(static_cast<size_t>(entry[kLength]));
    for (size_t axis = 0; axis < run.size(); ++axis) run[axis] = entry[kSizes + axis];
    result[name_of(slot)] = py::make_tuple(run, held(port), entry[kBroadcast] != 0);
  }
  return result;
}

}  // namespace neuraltypes
