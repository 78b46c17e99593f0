#include <regex>
#include <sstream>

#include "interpreter/program.hpp"

namespace {

size_t register_named(Program &program, const std::string &name) {
  return program.registers.try_emplace(name, program.registers.size()).first->second;
}

// Shared memory starts at 0, and a parameter's address is its number.
Term parse_term(Program &program, const std::string &word) {
  if (const size_t at = word.find("_param_"); at != std::string::npos)
    return {0, std::stoull(word.substr(at + 7))};
  if (word == "global_smem")
    return {0, 0};
  if (isdigit(word[0]) != 0 || word[0] == '-')
    return {0, std::stoull(word, nullptr, 0)};
  return {register_named(program, word), 0};
}

Instruction parse_instruction(Program &program, const std::string &text) {
  static const std::regex parts(R"(\s*(?:@(!?)(\S+)\s+)?(\S+)\s*([^]*))"),
      term(R"(([^\s,|+{}\[\]]+)(?:\s*\+\s*(-?\w+))?)");
  std::smatch found;
  std::regex_match(text, found, parts);
  Instruction instruction = {
      text,
      found[3],
      found[4],
      {register_named(program, found[2]), found[2].length() == 0 || found[1].length() != 0}};
  const std::string operands = found[4];
  for (std::sregex_iterator it(operands.begin(), operands.end(), term), end; it != end; ++it) {
    instruction.terms.push_back(parse_term(program, (*it)[1]));
    instruction.terms.back().number += (*it)[2].matched ? std::stoull((*it)[2], nullptr, 0) : 0;
  }
  return instruction;
}

} // namespace

// Triton puts each statement on a line of its own.
Program parse(const std::string &ptx) {
  Program program;
  std::istringstream lines(ptx);
  for (std::string line; std::getline(lines, line);) {
    line = line.substr(0, line.find("//"));
    line.erase(0, line.find_first_not_of(" \t"));
    line.erase(line.find_last_not_of(" \t") + 1);
    if (line.ends_with(':'))
      program.labels[line.substr(0, line.size() - 1)] = program.instructions.size();
    else if (line.ends_with(';') && line[0] != '.')
      program.instructions.push_back(parse_instruction(program, line.substr(0, line.size() - 1)));
  }
  return program;
}
