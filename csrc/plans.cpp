#include "plans.h"

#include "constructors.h"
#include "keys.h"
#include "literals.h"
#include "runtime.h"

namespace neuraltypes {
namespace {

std::array<py::object, 2> pair_of(const py::tuple& pair) { return {pair[0], pair[1]}; }

bool declares_nothing(const py::object& side) { return side.is_none() || side.ptr() == Py_Ellipsis; }

// Adds one to a count for as long as it lives.
struct Counted {
  explicit Counted(unsigned& given) : count(++given) {}
  ~Counted() { --count; }
  unsigned& count;
};

}  // namespace

Plans::Plans(py::handle site) : cache_(get(site, "plans")), given_(pair_of(get(cache_, "given"))) {
  const Sides reads = pair_of(get(cache_, "reads"));
  reads_ = {reads[0].cast<bool>(), reads[1].cast<bool>()};
  asks_instance_ = reads_[0] || reads_[1];
}

Plans::Paths* Plans::paths_of(unsigned version) {
  if (version != recent_version_) {
    const auto found = by_version_.find(version);
    if (found == by_version_.end()) return nullptr;
    recent_version_ = version;
    recent_paths_ = &found->second;
  }
  return recent_paths_;
}

HeldPlan Plans::recall(PyObject* instance) {
  const unsigned version = instance ? assigned_class_version(Py_TYPE(instance)) : kNoInstance;
  if (Paths* paths = paths_of(version)) {
    const Counted search(searches_);
    for (Path& path : *paths) {
      Guards::Values values;
      Key key;
      if (!path.guards.hold() || !path.guards.read(instance ? instance : Py_None, values) ||
          !path.guards.make_key(values, key)) {
        continue;
      }
      const Row* row = path.rows.find(key);
      if (row == nullptr) continue;
      if (row->plan.plan == nullptr) return complete(row->sides, instance);
      for (int port = 0; port < 3; ++port) prefetch(row->ports + port);
      prefetch(row->plan.plan);
      HeldPlan plan = row->plan;
      if (!path.guards.has_steps() && path.guards.is_tested()) {
        set_latest(plan, version, path.guards.has_cells() ? &path.guards : nullptr);
      }
      return plan;
    }
  }
  return evaluate(instance, version);
}

HeldPlan Plans::complete(Sides sides, PyObject* instance) {
  static const auto& names = *new Sides{interned("input_types"), interned("output_types")};
  const bool declares = instance && PyType_IsSubtype(Py_TYPE(instance), as_type(runtime->typing));
  for (size_t side = 0; side < sides.size(); ++side) {
    if (sides[side]) continue;
    sides[side] =
        declares && reads_[side] ? owned(PyObject_GetAttr(instance, names[side].ptr())) : given_[side];
  }
  return look_up(std::move(sides));
}

HeldPlan Plans::evaluate(PyObject* instance, unsigned version) {
  if (instance == nullptr && declares_nothing(given_[0]) && declares_nothing(given_[1])) {
    HeldPlan plan = look_up(given_);
    set_latest(plan, version);
    return plan;
  }
  if (version == 0) return complete({}, instance);
  const py::handle first = instance ? instance : Py_None;
  const py::tuple declared = get(cache_, "evaluate")(first);
  bool was_known = false;
  HeldPlan plan = look_up(pair_of(declared), &was_known);
  if (was_known) {
    const py::object lesson = cache_.attr("learn")(first, declared);
    // A lesson about a class that has changed meanwhile goes under a version that no call will have.
    if (!lesson.is_none()) keep(lesson, version);
  }
  return plan;
}

void Plans::keep(const py::tuple& lesson, unsigned version) {
  Row row{{}, nullptr, pair_of(lesson[2])};
  for (py::object& side : row.sides) {
    if (side.is(runtime->absent)) side = {};
  }
  if (row.sides[0] && row.sides[1]) {
    row.plan = look_up(row.sides);
    row.ports = row.plan.plan->ports.data();
  }

  Guards guards(lesson[0]);
  Guards::Values values;
  for (py::handle value : py::list(lesson[1])) values.push_back(held(value.ptr()));
  Key key;
  if (!guards.make_key(values, key)) return;

  decltype(by_version_) dropped;  // They die last, as that can run Python code.
  if (by_version_.size() >= kMaxVersions && searches_ == 0) {
    dropped.swap(by_version_);
    latest_epoch_ = recent_version_ = 0;
    recent_paths_ = nullptr;
  }
  Paths& paths = by_version_[version];
  const auto same = std::find_if(paths.begin(), paths.end(),
                                 [&](const Path& path) { return path.guards.source.is(guards.source); });
  (same == paths.end() ? paths.emplace_front(Path{std::move(guards)}) : *same)
      .rows.store(key, std::move(row));
}

HeldPlan Plans::look_up(Sides sides, bool* was_known) {
  for (py::object& side : sides) {
    // Another mapping, such as an OrderedDict, has its own idea of what it holds and in which order.
    if (!PyDict_CheckExact(side.ptr()) && !declares_nothing(side) && runtime->mapping.has(side.ptr())) {
      side = py::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(side);
    }
  }
  Key key;
  const auto make_key = [&] {
    key.truncate(0);
    return flatten(sides[0].ptr(), key, is_immutable) && flatten(sides[1].ptr(), key, is_immutable);
  };
  const bool has_key = make_key();
  if (const HeldPlan* found = has_key ? by_declaration_.find(key) : nullptr) {
    if (was_known) *was_known = true;
    return *found;
  }
  const StoredKey before(key);
  const py::object owner = runtime->native_plan(cache_, sides[0], sides[1]);
  HeldPlan built{owner, owner.cast<const Plan*>()};
  // Another thread may have changed a dict meanwhile.
  if (has_key && make_key() && before == key) by_declaration_.store(key, built);
  return built;
}

void Plans::set_latest(HeldPlan plan, unsigned version, const Guards* cells) {
  latest_cells_ = cells;
  latest_version_ = version;
  latest_epoch_ = epoch;
  std::swap(latest_, plan);  // The old one dies once this one is whole.
}

int Plans::traverse(visitproc visit, void* arg) const {
  for (const py::object* object : {&cache_, &given_[0], &given_[1], &latest_.owner}) Py_VISIT(object->ptr());
  for (const auto& [version, paths] : by_version_) {
    for (const Path& path : paths) {
      Py_VISIT(path.guards.source.ptr());
      for (const auto& [hash, row] : path.rows.rows()) {
        Py_VISIT(row.value.plan.owner.ptr());
        for (const py::object& side : row.value.sides) Py_VISIT(side.ptr());
        for (const py::object& object : row.key.objects()) Py_VISIT(object.ptr());
      }
    }
  }
  for (const auto& [hash, row] : by_declaration_.rows()) {
    Py_VISIT(row.value.owner.ptr());
    for (const py::object& object : row.key.objects()) Py_VISIT(object.ptr());
  }
  return 0;
}

}  // namespace neuraltypes
