// A bounded table that is looked up by a flattened Python value, without running Python code.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "cpython.h"
#include "small_vector.h"

namespace neuraltypes {

// One piece of a flattened value.
struct Atom {
  enum Kind { identity, text, integer, real, tuple, list, nest, dict };

  Kind kind;
  uint64_t number;  // An address, a hash, a value or a length.
  PyObject* object = nullptr;

  static Atom of_identity(PyObject* value) { return {identity, reinterpret_cast<uintptr_t>(value), value}; }
  static Atom of_text(PyObject* exact_str) {
    return {text, static_cast<uint64_t>(PyUnicode_Type.tp_hash(exact_str)), exact_str};
  }
  static Atom of_length(Kind container, Py_ssize_t length) {
    return {container, static_cast<uint64_t>(length)};
  }

  bool operator==(const Atom& other) const {
    return number == other.number && kind == other.kind && (kind != text || same_text(object, other.object));
  }
};

// Borrows its objects, so it is good only until Python code runs.
using Key = SmallVector<Atom, 32>;

// Keeps its objects alive, so that no other object can take the address of one.
class StoredKey {
 public:
  explicit StoredKey(const Key& key) : atoms_(key.begin(), key.end()) {
    for (const Atom& atom : key) {
      if (atom.object) objects_.push_back(held(atom.object));
    }
  }

  bool operator==(const Key& key) const {
    return std::equal(atoms_.begin(), atoms_.end(), key.begin(), key.end());
  }
  const std::vector<py::object>& objects() const { return objects_; }

 private:
  std::vector<Atom> atoms_;
  std::vector<py::object> objects_;
};

template <typename Value>
class Memo {
 public:
  struct Row {
    StoredKey key;
    Value value;
  };

  explicit Memo(size_t limit) : limit_(limit) {}

  // The result is good until Python code runs.
  const Value* find(const Key& key) const {
    if (last_ && last_->key == key) return &last_->value;
    const auto found = rows_.find(hash(key));
    if (found == rows_.end() || !(found->second.key == key)) return nullptr;
    last_ = &found->second;
    return &last_->value;
  }

  // A full table starts again. Dropping a row can run Python code, which can come back here, so rows
  // leave the table first and die when this function returns.
  void store(const Key& key, Value value) {
    last_ = nullptr;
    Rows dropped;
    if (rows_.size() >= limit_) dropped.swap(rows_);
    const auto replaced = rows_.extract(hash(key));
    rows_.emplace(hash(key), Row{StoredKey(key), std::move(value)});
  }

  const auto& rows() const { return rows_; }

 private:
  using Rows = std::unordered_map<uint64_t, Row>;

  static uint64_t hash(const Key& key) {
    uint64_t mixed = 0;
    for (const Atom& atom : key)
      mixed = (mixed ^ (mixed >> 29) ^ atom.number) * 0x9E3779B97F4A7C15u + atom.kind;
    return mixed;
  }

  size_t limit_;
  Rows rows_;
  mutable const Row* last_ = nullptr;
};

}  // namespace neuraltypes
