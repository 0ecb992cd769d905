#include "sizes.h"

#include <cmath>
#include <limits>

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

Verdict Sizes::match_any(const Leaf& leaf, const int64_t* sizes, size_t rank, const Port& port) {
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

Verdict Sizes::match_formula(const Formula& formula, int64_t size) {
  double wanted = 0;
  const Outcome outcome = evaluate(formula, wanted);
  if (outcome == Outcome::unsure) return Verdict::unsure;
  postponed = postponed || outcome == Outcome::unbound;
  return passes_if(outcome == Outcome::unbound || static_cast<double>(size) == wanted);
}

// Broadcasts the two runs together. Each must equal the outcome unless it has a `#`.
bool Sizes::match_run(const Run& run, const int64_t* sizes, size_t length, const Port& port) {
  const Bound old = bound_[run.slot];
  if (old.port == nullptr) {
    bind_run(run.slot, sizes, length, port, run.broadcast);
    return true;
  }
  const int64_t* old_sizes = runs_.begin() + old.size;
  const bool equal = std::equal(sizes, sizes + length, old_sizes, old_sizes + old.length);
  if (equal && (run.broadcast || !old.broadcast)) return true;
  if ((length < old.length && !run.broadcast) || (length > old.length && !old.broadcast)) return false;

  Shape merged;
  for (size_t from_end = std::max<size_t>(length, old.length); from_end > 0; --from_end) {
    const int64_t size = from_end <= length ? sizes[length - from_end] : 1;
    const int64_t old_size = from_end <= old.length ? old_sizes[old.length - from_end] : 1;
    if (size != old_size && !(run.broadcast && size == 1) && !(old.broadcast && old_size == 1)) return false;
    merged.push_back(size == 1 ? old_size : size);
  }
  if (old.broadcast) bind_run(run.slot, merged.begin(), merged.size(), *old.port, run.broadcast);
  return true;
}

void Sizes::bind_run(size_t slot, const int64_t* sizes, size_t length, const Port& port, bool broadcast) {
  bind(slot, {&port, static_cast<int64_t>(runs_.size()), static_cast<uint32_t>(length), true, broadcast});
  for (size_t axis = 0; axis < length; ++axis) runs_.push_back(sizes[axis]);
}

void Sizes::undo(size_t mark) {
  for (size_t index = trail_.size(); index > mark; --index) {
    bound_[trail_[index - 1].slot] = trail_[index - 1].before;
  }
  trail_.truncate(mark);
}

Sizes::Outcome Sizes::evaluate(const Formula& formula, double& result) const {
  if (formula.kind == Formula::number) {
    result = formula.value;
  } else if (formula.kind == Formula::name) {
    if (bound_[formula.slot].port == nullptr) return Outcome::unbound;
    result = static_cast<double>(bound_[formula.slot].size);
  } else if (formula.kind == Formula::lookup) {
    const std::optional<double> number = look_up(formula);
    if (!number) return Outcome::unbound;
    result = *number;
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

// A tensor gives nothing: to read its value would wait for its device.
std::optional<double> Sizes::look_up(const Formula& formula) const {
  SmallVector<PyObject*, 4> values;
  for (const Port* port : formula.arguments) {
    PyObject* given = port->argument(arguments_);
    values.push_back(given ? given : port->default_value);
  }
  py::object number = owned(PyObject_Vectorcall(formula.function, values.begin(), values.size(), nullptr));
  if (PyFloat_CheckExact(number.ptr())) return PyFloat_AS_DOUBLE(number.ptr());
  if (!PyLong_CheckExact(number.ptr())) {
    if (is_tensor(number.ptr())) return std::nullopt;
    // To ask a symbolic size for its value would fix it at that value.
    if (py::isinstance(number, runtime->sym_int)) return kUnsure;
    number = owned(PyNumber_Index(number.ptr()));
  }
  int overflow = 0;
  const auto whole = static_cast<double>(PyLong_AsLongLongAndOverflow(number.ptr(), &overflow));
  return overflow ? kUnsure : whole;
}

py::dict Sizes::to_python() const {
  py::dict result;
  for (size_t slot = 0; slot < bound_.size(); ++slot) {
    const Bound& bound = bound_[slot];
    if (bound.port == nullptr) continue;
    py::tuple run(bound.length);
    for (size_t axis = 0; axis < bound.length; ++axis)
      run[axis] = runs_[static_cast<size_t>(bound.size) + axis];
    const py::object size = bound.variadic ? py::object(run) : py::object(py::int_(bound.size));
    result[plan_.size_names[slot]] = py::make_tuple(size, held(bound.port->name), bound.broadcast);
  }
  return result;
}

}  // namespace neuraltypes
