// A kernel of PTX, as far as Triton's small matrix products need it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/state.hpp"
#include "ptx/types.cuh"

// A register plus a number. Register 0 always holds 0.
struct Term {
  size_t reg;
  u64 number;
};

struct Instruction {
  std::string text, name;  // such as "ld.shared.v4.b32"
  std::string label;       // that it branches to
  Term guard;              // it is skipped if that register's truth equals the number
  std::vector<Term> terms; // all operands in a row, vectors included

  bool is(const char *start) const { return name.starts_with(start); }
  bool has(const char *part) const { return name.find(part) != std::string::npos; }
};

struct Program {
  std::vector<Instruction> instructions;
  std::map<std::string, size_t> labels, registers = {{"", 0}, {"%tid.x", 1}};
  std::vector<u64> params;
};

// A thread, at one instruction.
struct Step {
  const Instruction &instruction;
  std::vector<u64> &registers;

  size_t count() const { return instruction.terms.size(); }
  u64 in(size_t i) const {
    return registers[instruction.terms.at(i).reg] + instruction.terms[i].number;
  }
  u32 word(size_t i) const { return u32(in(i)); }
  u64 &out(size_t i) const { return registers[instruction.terms.at(i).reg]; }

  [[noreturn]] void refuse() const {
    sim::fault("cannot run \"%.200s\"", instruction.text.c_str());
  }
};

Program parse(const std::string &ptx);

// As the running thread of the engine.
void execute(const Program &program);
void execute_on_tensor_cores(const Step &step);
