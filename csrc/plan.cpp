#include "plan.h"

#include <limits>
#include <string_view>
#include <unordered_map>

#include "literals.h"

namespace neuraltypes {
namespace {

const std::unordered_map<std::string_view, Node::Kind> kNodeKinds = {{"Leaf", Node::leaf},
                                                                     {"Repeated", Node::repeated},
                                                                     {"Positional", Node::positional},
                                                                     {"Record", Node::record},
                                                                     {"Choice", Node::choice},
                                                                     {"Instance", Node::instance},
                                                                     {"Unresolved", Node::unresolved},
                                                                     {"Undeclared", Node::undeclared}};

const std::unordered_map<std::string_view, Formula::Kind> kOperators = {
    {"+", Formula::add},    {"-", Formula::subtract},      {"*", Formula::multiply},
    {"/", Formula::divide}, {"//", Formula::floor_divide}, {"%", Formula::modulo},
    {"**", Formula::power}, {"min", Formula::min},         {"max", Formula::max}};

std::string_view class_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

// Borrows a field that the object holds, or returns null for `None`.
PyObject* borrow(py::handle object, const char* name) {
  const py::object found = get(object, name);
  return found.is_none() ? nullptr : found.ptr();
}

// Tells whether no tensor can pass for this node, as none can for `None` or `int`.
bool refuses_tensors(const Node& node) {
  return node.kind == Node::instance && node.classes.refuse_tensors();
}

// Copies a Python plan into `plan`.
class Copier {
 public:
  explicit Copier(Plan& plan) : plan_(plan), source_(plan.source) {}

  void copy() {
    const py::tuple inputs = get(source_, "inputs");
    const py::object outputs = get(source_, "outputs");
    plan_.checks_outputs = !outputs.is_none();
    plan_.ports.reserve(inputs.size() + (plan_.checks_outputs ? py::len(outputs) : 0) + 2);  // None may move.
    plan_.inputs = ports(inputs);
    if (plan_.checks_outputs) plan_.outputs = ports(outputs);
    if (PyObject* more = borrow(source_, "more_positional")) plan_.more_positional = port(more);
    if (PyObject* more = borrow(source_, "more_keywords")) plan_.more_keywords = port(more);
    plan_.output_tags = get(source_, "output_tags").cast<uint32_t>();
    plan_.unpack = flag(source_, "unpack");
    plan_.lone_container = plan_.unpack && flag(source_, "lone_container");
    for (const Port& output : plan_.outputs) plan_.required_outputs += output.required;
    for (const auto& [record, shared] : records_) record->own = names_below(*record, true) & ~shared;
  }

 private:
  PyObject* intern(py::handle text) {
    PyObject* name = py::str(text).release().ptr();
    PyUnicode_InternInPlace(&name);
    return plan_.names.emplace_back(owned(name)).ptr();
  }

  Ports ports(const py::tuple& from) {
    const Port* first = plan_.ports.data() + plan_.ports.size();
    for (py::handle each : from) port(each);
    return {first, first + from.size()};
  }

  const Port* port(py::handle from) {
    const uint32_t place = place_of(get(from, "node"));
    const auto position = std::min<Py_ssize_t>(get(from, "position").cast<Py_ssize_t>(), INT32_MAX);
    plan_.ports.push_back({place ? plan_.nodes[place - 1]->head : Head{}, intern(get(from, "name")),
                           get(from, "default").ptr(), static_cast<int32_t>(position), place,
                           flag(from, "required")});
    return &plan_.ports.back();
  }

  const Node* node(py::handle from) {
    const uint32_t place = place_of(from);
    return place ? plan_.nodes[place - 1].get() : nullptr;
  }

  // Copies a node, unless it has been copied, and returns its place as a `Port` holds it.
  uint32_t place_of(py::handle from) {
    if (from.is_none()) return 0;
    if (class_name(from) == "Recursion") return place_of(get(from, "target"));
    const Node::Kind kind = kNodeKinds.at(class_name(from));
    const auto place = static_cast<uint32_t>(plan_.nodes.size() + 1);
    if (const auto [found, is_new] = places_.emplace(from.ptr(), place); !is_new) return found->second;
    Node& copy = *plan_.nodes.emplace_back(std::make_unique<Node>());
    copy.kind = kind;
    fill(copy, from);
    return place;
  }

  void fill(Node& copy, py::handle from) {
    switch (copy.kind) {
      case Node::leaf:
        return fill_leaf(copy, from);
      case Node::choice:
        return fill_choice(copy, from);
      case Node::instance:
        copy.classes = Classes(get(from, "classes"));
        copy.values = borrow(from, "values");
        copy.bases = borrow(from, "bases");
        return;
      case Node::unresolved:
      case Node::undeclared:
        return;
      default:
        return fill_container(copy, from);
    }
  }

  void fill_container(Node& copy, py::handle from) {
    const py::object cls = get(from, "cls");
    copy.classes = Classes(cls);
    copy.plain = flag(from, "plain");
    copy.keyed = copy.kind != Node::positional && flag(from, "keyed");
    if (copy.kind == Node::repeated) {
      copy.parts = {{nullptr, node(get(from, "item")), true}, {nullptr, node(get(from, "key")), true}};
      return;
    }
    for (py::handle field : get(from, "fields")) {
      copy.parts.push_back({intern(get(field, "name")), node(get(field, "node")), flag(field, "required")});
    }
    copy.scoped = as_type(cls) != &PyTuple_Type;
    if (!copy.scoped) return;
    Slots shared = 0;
    for (py::handle name : get(from, "shared")) shared |= slot_bit(slot(name));
    records_.emplace(&copy, shared);
  }

  void fill_choice(Node& copy, py::handle from) {
    copy.overlaps = flag(from, "overlaps");
    copy.sizes_overlap = flag(from, "sizes_overlap");
    for (py::handle arm : get(from, "arms")) copy.parts.push_back({nullptr, node(arm), true});
    const auto may_fit = [](const Field& arm) { return !arm.node || !refuses_tensors(*arm.node); };
    if (std::count_if(copy.parts.begin(), copy.parts.end(), may_fit) != 1) return;
    const Node* only = std::find_if(copy.parts.begin(), copy.parts.end(), may_fit)->node;
    if (only) copy.head = only->head;
  }

  void fill_leaf(Node& copy, py::handle from) {
    const py::object type = get(from, "type"), cls = get(from, "cls"), variadic = get(from, "variadic");
    Leaf& leaf = copy.array;
    copy.classes = Classes(cls);
    leaf.dtypes = borrow(type, "dtypes");
    leaf.depth = get(from, "depth").cast<int>();
    leaf.any_depth = flag(from, "any_depth");
    leaf.takes_exact_tensor = cls.is_none() || as_type(cls) == torch.tensor;
    leaf.strict = flag(type, "strict");
    leaf.optional = flag(type, "optional");
    leaf.has_shape = borrow(type, "dims") != nullptr;
    leaf.has_lookups = flag(from, "lookups");
    leaf.min_rank = static_cast<int64_t>(py::len(get(from, "axes")));
    leaf.max_rank = borrow(from, "rank") ? leaf.min_rank : std::numeric_limits<int64_t>::max();
    const py::tuple sized = get(from, "sized");
    leaf.sized.reserve(sized.size());
    for (py::handle pair : sized) leaf.sized.push_back(dim(pair.cast<py::tuple>()));
    if (!variadic.is_none()) {
      const auto [run, before, after] = variadic.cast<std::tuple<py::object, size_t, size_t>>();
      if (PyObject* name = borrow(run, "name")) {
        leaf.run = Run{slot(name), before, after, flag(run, "broadcast")};
        plan_.runs |= slot_bit(leaf.run->slot);
      }
    }
    copy.head = head_of(copy, type, flag(from, "tags"));
  }

  static Head head_of(const Node& node, py::handle type, bool tags) {
    const Leaf& leaf = node.array;
    Head head;
    head.type = type.ptr();
    head.leaf = &node;
    head.tags = tags;
    head.dtype_codes = leaf.dtypes ? 0 : ~uint64_t{0};
    const auto is_plain_name = [](const Dim& each) { return each.slot && !each.broadcast; };
    const bool is_short = leaf.max_rank <= static_cast<int64_t>(head.slots.size());
    if (!is_short || !leaf.takes_exact_tensor) return head;
    if (!std::all_of(leaf.sized.begin(), leaf.sized.end(), is_plain_name)) return head;
    head.rank = static_cast<int8_t>(leaf.min_rank);
    head.bare = leaf.depth == 0;
    head.slots.fill(Head::kEnd);
    for (const Dim& each : leaf.sized) {
      const auto slot = head.slots.begin() + each.axis;
      *slot = static_cast<uint8_t>(*each.slot);
      std::replace(head.slots.begin(), slot, Head::kEnd, Head::kAnySize);
    }
    return head;
  }

  Dim dim(const py::tuple& with_axis) {
    const py::object from = with_axis[0];
    Dim copy;
    copy.axis = with_axis[1].cast<int64_t>();
    copy.broadcast = flag(from, "broadcast");
    if (PyObject* name = borrow(from, "name")) {
      copy.slot = slot(name);
    } else {
      copy.formula = formula(get(from, "formula"));
    }
    return copy;
  }

  Formula formula(const py::object& from) {
    Formula copy;
    if (py::isinstance<py::int_>(from)) {
      int overflow = 0;  // A number that large makes the walk unsure, as infinity does.
      const auto number = static_cast<double>(PyLong_AsLongLongAndOverflow(from.ptr(), &overflow));
      copy.value = overflow ? std::numeric_limits<double>::infinity() : number;
    } else if (py::isinstance<py::str>(from)) {
      copy.kind = Formula::name;
      copy.slot = slot(from);
    } else if (class_name(from) == "Lookup") {
      copy.kind = Formula::lookup;
      copy.function = borrow(from, "function");
      for (py::handle name : get(from, "arguments")) copy.arguments.push_back(intern(name));
    } else {
      copy.kind = kOperators.at(get(from, "symbol").cast<std::string_view>());
      copy.operands = {formula(get(from, "left")), formula(get(from, "right"))};
    }
    return copy;
  }

  size_t slot(py::handle name) {
    std::vector<PyObject*>& names = plan_.size_names;
    for (size_t index = 0; index < names.size(); ++index) {
      if (same_text(names[index], name.ptr())) return index;
    }
    if (names.size() == kMaxSlots) {
      plan_.has_slots_for_all = false;
      return 0;
    }
    names.push_back(intern(name));
    return names.size() - 1;
  }

  // Returns the names that a record's scope sees. Of a record inside it, those are the shared ones.
  Slots names_below(const Node& from, bool is_start) {
    if (is_start) visited_.clear();
    if (from.scoped && !is_start) return records_.at(const_cast<Node*>(&from));
    if (std::find(visited_.begin(), visited_.end(), &from) != visited_.end()) return 0;
    visited_.push_back(&from);
    Slots names = from.array.run ? slot_bit(from.array.run->slot) : 0;
    for (const Dim& each : from.array.sized)
      names |= each.slot ? slot_bit(*each.slot) : names_in(each.formula);
    for (const Field& part : from.parts) names |= part.node ? names_below(*part.node, false) : 0;
    return names;
  }

  static Slots names_in(const Formula& formula) {
    Slots names = formula.kind == Formula::name ? slot_bit(formula.slot) : 0;
    for (const Formula& operand : formula.operands) names |= names_in(operand);
    return names;
  }

  Plan& plan_;
  py::handle source_;
  std::unordered_map<PyObject*, uint32_t> places_;
  std::unordered_map<Node*, Slots> records_;  // Each with its shared names.
  std::vector<const Node*> visited_;
};

}  // namespace

Plan::Plan(py::object python_plan) : source(std::move(python_plan)) { Copier(*this).copy(); }

int Plan::traverse(visitproc visit, void* arg) const {
  Py_VISIT(source.ptr());
  for (const Port& port : ports) Py_VISIT(port.head.last_tag.ptr());
  for (const auto& node : nodes) {
    Py_VISIT(node->head.last_tag.ptr());
    const Leaf& leaf = node->array;
    for (const Passed* passed : {&leaf.accepted_types, &leaf.kept_types, &leaf.passed_dtypes}) {
      for (const py::object& object : passed->objects()) Py_VISIT(object.ptr());
    }
  }
  return 0;
}

}  // namespace neuraltypes
