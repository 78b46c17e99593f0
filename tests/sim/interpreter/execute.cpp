// The usual instructions: integers, memory, branches and barriers.
#include <cstring>

#include "interpreter/program.hpp"
#include "ptx/arithmetic.cuh"
#include "ptx/sm100/tcgen05.cuh"
#include "ptx/sm90/barriers.cuh"
#include "ptx/threads.cuh"

namespace {

// The one that ends at `end` of an instruction's name.
struct Type {
  unsigned bits;
  bool is_signed;

  Type(const std::string &name, size_t end) {
    const char *word = &name[name.rfind('.', end - 1) + 1];
    bits = word[0] == 'p' ? 1 : unsigned(strtoul(word + 1, nullptr, 10));
    is_signed = word[0] == 's';
  }

  explicit Type(const std::string &name) : Type(name, name.size()) {}

  u64 cut(u64 value) const { return value << (64 - bits) >> (64 - bits); }
  u64 extended(u64 value) const {
    return is_signed ? u64(i64(value << (64 - bits)) >> (64 - bits)) : cut(value);
  }
};

bool compare(const Step &step, const Type &type) {
  const u64 a = type.extended(step.in(1)), b = type.extended(step.in(2));
  const bool is_less = type.is_signed ? i64(a) < i64(b) : a < b;
  const std::map<std::string, bool> tests = {{"eq", a == b},   {"ne", a != b},
                                             {"lt", is_less},  {"le", is_less || a == b},
                                             {"ge", !is_less}, {"gt", !is_less && a != b}};
  return tests.at(step.instruction.name.substr(5, 2));
}

u64 calculate(const Step &step) {
  const Instruction &own = step.instruction;
  Type type(own.name), result = type;
  const auto in = [&](size_t i) { return i < step.count() ? type.extended(step.in(i)) : 0; };
  if (own.is("setp."))
    return compare(step, type);
  if (own.is("cvt."))
    return Type(own.name, own.name.rfind('.')).cut(in(1));
  if (own.is("bfe.")) {
    type.bits = step.word(3);
    return result.cut(type.extended(step.in(1) >> step.word(2)));
  }
  if (own.has(".hi") || own.has(".f") || (own.is("mov.") && step.count() != 2))
    step.refuse();
  result.bits *= own.has(".wide") ? 2 : 1;
  const u64 a = in(1), b = in(2), shift = b % 64;
  const std::map<std::string, u64> values = {
      {"mov", a},
      {"neg", -a},
      {"add", a + b},
      {"sub", a - b},
      {"mul", a * b},
      {"mad", a * b + (step.count() > 3 ? step.in(3) : 0)},
      {"and", a & b},
      {"or", a | b},
      {"xor", a ^ b},
      {"shl", a << shift},
      {"shr", type.is_signed ? u64(i64(a) >> shift) : a >> shift},
      {"selp", in(3) != 0 ? a : b},
      {"prmt", ptx::prmt(u32(a), u32(b), u32(in(3)))}};
  const auto value = values.find(own.name.substr(0, own.name.find('.')));
  if (value == values.end())
    step.refuse();
  return result.cut(value->second);
}

char *memory_at(const Step &step, u64 address, size_t bytes) {
  if (step.instruction.has(".shared"))
    return sim::shared_at(u32(address), bytes);
  sim::check_global(reinterpret_cast<char *>(address), bytes);
  return reinterpret_cast<char *>(address);
}

void move(const Step &step) {
  const bool stores = step.instruction.is("st.");
  const size_t size = Type(step.instruction.name).bits / 8, count = step.count() - 1;
  const u64 address = step.in(stores ? 0 : count);
  char *const memory = memory_at(step, address, size * count);
  for (size_t i = 0; i < count; ++i) {
    u64 value = stores ? step.in(i + 1) : 0;
    stores ? memcpy(memory + i * size, &value, size) : memcpy(&value, memory + i * size, size);
    if (!stores)
      step.out(i) = value;
  }
  if (stores && step.instruction.has(".shared"))
    sim::note_generic_write(*sim::running->block, u32(address));
}

void move_matrices(const Step &step) {
  const bool stores = step.instruction.is("st");
  const size_t count = step.count() - 1;
  const u32 own = step.word(stores ? 0 : count), lane = sim::thread_index.x % sim::kLanes;
  if (step.instruction.has(".trans"))
    step.refuse();
  for (size_t i = 0; i < count; ++i) {
    const u32 row = ptx::shuffle(own, int(8 * i + lane / 4));
    u32 &pair = *reinterpret_cast<u32 *>(sim::shared_at(row + lane % 4 * 4, sizeof(u32)));
    if (stores)
      pair = step.word(i + 1);
    else
      step.out(i) = pair;
  }
  ptx::sync_warp();
}

// Triton has no fence between these copies and its MMAs, so they do not count as generic writes.
void copy(const Step &step) {
  if (step.count() < 4)
    return; // a commit or a wait
  char *const target = sim::shared_at(step.word(0), step.word(2));
  memset(target, 0, step.word(2));
  if (step.word(3) == 0)
    return;
  sim::check_global(reinterpret_cast<char *>(step.in(1)), step.word(3));
  memcpy(target, reinterpret_cast<char *>(step.in(1)), step.word(3));
}

// Nor does it have the fences of tcgen05, which the PTX ISA asks for. They are implied here.
void synchronise(const Step &step) {
  const Instruction &own = step.instruction;
  ptx::tcgen05_fence_before();
  if (own.is("bar.sync") && step.count() == 1) {
    ptx::sync_block();
  } else if (own.is("mbarrier.init")) {
    ptx::mbarrier_init(step.word(0), int(step.word(1)));
  } else if (own.is("mbarrier.try_wait.parity")) {
    ptx::mbarrier_wait(step.word(1), step.word(2));
    step.out(0) = 1;
  } else if (!own.is("mbarrier.inval")) {
    step.refuse();
  }
  ptx::tcgen05_fence_after();
}

void run(const Step &step, const Program &program) {
  const Instruction &own = step.instruction;
  if (own.is("tcgen05.") || own.is("mma."))
    execute_on_tensor_cores(step);
  else if (own.is("bar.") || own.is("mbarrier."))
    synchronise(step);
  else if (own.is("fence.proxy.async"))
    ptx::fence_proxy_async();
  else if (own.is("ld.param"))
    step.out(0) = program.params.at(step.in(1));
  else if (own.is("ld.") || own.is("st."))
    move(step);
  else if (own.is("ldmatrix.") || own.is("stmatrix."))
    move_matrices(step);
  else if (own.is("cp.async."))
    copy(step);
  else if (own.is("shfl.sync.idx"))
    step.out(0) = ptx::shuffle(step.word(1), int(step.word(2)));
  else if (own.is("elect.sync"))
    step.out(1) = ptx::shuffle(0, 0) == sim::thread_index.x % sim::kLanes;
  else
    step.out(0) = calculate(step);
}

} // namespace

void execute(const Program &program) {
  std::vector<u64> registers(program.registers.size());
  registers[program.registers.at("%tid.x")] = sim::thread_index.x;
  for (size_t next = 0;;) {
    const Instruction &instruction = program.instructions.at(next++);
    if ((registers[instruction.guard.reg] != 0) == (instruction.guard.number != 0))
      continue;
    if (instruction.is("ret"))
      return;
    if (instruction.is("bra"))
      next = program.labels.at(instruction.label);
    else
      run({instruction, registers}, program);
  }
}
