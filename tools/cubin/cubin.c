#include "cubin.h"

#include <elf.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The section .nv.info is a list of records: a format, an attribute, then two bytes that are
 * either the value or, in the sized format, the length of the value that follows. */
enum { SIZED_FORMAT = 4, FRAME_SIZE_ATTRIBUTE = 0x11, REGISTERS_ATTRIBUTE = 0x2f };

static bool slice(Bytes whole, uint64_t offset, uint64_t size, Bytes *part) {
  if (offset > whole.size || size > whole.size - offset)
    return false;
  *part = (Bytes){whole.data + offset, size};
  return true;
}

static bool copy_out(Bytes whole, uint64_t offset, void *target, size_t size) {
  Bytes part;
  if (!slice(whole, offset, size, &part))
    return false;
  memcpy(target, part.data, size);
  return true;
}

static bool is_named(Bytes strings, uint32_t offset, const char *name) {
  Bytes text;
  return slice(strings, offset, strlen(name) + 1, &text) && !memcmp(text.data, name, text.size);
}

static bool section_header(Bytes image, unsigned index, Elf64_Shdr *header) {
  Elf64_Ehdr file;
  return copy_out(image, 0, &file, sizeof file) && index < file.e_shnum &&
         copy_out(image, file.e_shoff + index * sizeof *header, header, sizeof *header);
}

static bool section_at(Bytes image, unsigned index, Bytes *contents) {
  Elf64_Shdr header;
  return section_header(image, index, &header) &&
         slice(image, header.sh_offset, header.sh_size, contents);
}

static bool section_named(Bytes image, const char *name, Bytes *contents) {
  Elf64_Ehdr file;
  Bytes names;
  if (!copy_out(image, 0, &file, sizeof file) || memcmp(file.e_ident, ELFMAG, SELFMAG) != 0 ||
      !section_at(image, file.e_shstrndx, &names))
    return false;
  Elf64_Shdr header;
  for (unsigned index = 0; section_header(image, index, &header); ++index)
    if (is_named(names, header.sh_name, name))
      return section_at(image, index, contents);
  return false;
}

static bool find_symbol(Bytes image, const char *name, Elf64_Sym *symbol) {
  Bytes symbols, names;
  if (!section_named(image, ".symtab", &symbols) || !section_named(image, ".strtab", &names))
    return false;
  for (size_t at = 0; copy_out(symbols, at, symbol, sizeof *symbol); at += sizeof *symbol)
    if (is_named(names, symbol->st_name, name))
      return true;
  return false;
}

/* Returns its size, or 0 if there is none of up to `room` bytes. */
static size_t read_variable(Bytes image, const char *kernel, const char *suffix, void *target,
                            size_t room) {
  char *name = format_text("%s_%s", kernel, suffix);
  Elf64_Sym symbol;
  Bytes section;
  const bool found = find_symbol(image, name, &symbol) && symbol.st_size <= room &&
                     section_at(image, symbol.st_shndx, &section) &&
                     copy_out(section, symbol.st_value, target, symbol.st_size);
  free(name);
  return found ? symbol.st_size : 0;
}

/* The largest value of the attribute over the cubin's functions, or -1. */
static int function_attribute(Bytes image, int attribute) {
  Bytes records;
  int largest = -1;
  if (!section_named(image, ".nv.info", &records))
    return largest;
  struct {
    uint8_t format, attribute;
    uint16_t size;
  } record;
  for (size_t at = 0; copy_out(records, at, &record, sizeof record);) {
    at += sizeof record;
    if (record.format != SIZED_FORMAT)
      continue;
    struct {
      int32_t symbol, value;
    } entry;
    if (record.attribute == attribute && copy_out(records, at, &entry, sizeof entry) &&
        entry.value > largest)
      largest = entry.value;
    at += record.size;
  }
  return largest;
}

bool read_cubin(Bytes image, const char *name, CubinFacts *facts) {
  Elf64_Sym entry;
  *facts = (CubinFacts){0};
  facts->property_count =
      (int)(read_variable(image, name, "properties", facts->properties, sizeof facts->properties) /
            sizeof(KernelProperty));
  facts->registers = function_attribute(image, REGISTERS_ATTRIBUTE);
  facts->stack_bytes = function_attribute(image, FRAME_SIZE_ATTRIBUTE);
  return facts->registers > 0 && facts->stack_bytes >= 0 && find_symbol(image, name, &entry) &&
         read_variable(image, name, "traits", &facts->traits, sizeof facts->traits) ==
             sizeof facts->traits &&
         read_variable(image, name, "origin", &facts->origin, sizeof facts->origin) ==
             sizeof facts->origin;
}

/* An instruction is two words, and its first 12 bits are the operation with its form of operands.
 */
enum { OPCODE_MASK = 0xfff };

static Bytes code_of(Bytes image, const char *name) {
  char *section = format_text(".text.%s", name);
  Bytes code = {0};
  (void)section_named(image, section, &code);
  free(section);
  return code;
}

/* Such a copy names uniform register 0, which the compiler never allocates. */
bool has_miscompiled_copy(Bytes image, const char *name) {
  enum { COPY_WITH_UNIFORM_TARGET = 0xdae, UNIFORM_REGISTER_MASK = 0x3f };
  const Bytes code = code_of(image, name);
  uint64_t instruction[2];
  for (size_t at = 0; copy_out(code, at, instruction, sizeof instruction); at += sizeof instruction)
    if ((instruction[0] & OPCODE_MASK) == COPY_WITH_UNIFORM_TARGET &&
        (instruction[1] & UNIFORM_REGISTER_MASK) == 0)
      return true;
  return false;
}

/* A combining kernel, which may do so, signals first. */
bool loads_before_waiting(Bytes image, const char *name) {
  enum { WAIT = 0x82e, SIGNAL = 0x82d, GLOBAL_LOAD = 0x181, ANY_FORM = 0x1ff };
  const Bytes code = code_of(image, name);
  bool has_loaded = false;
  uint64_t instruction[2];
  for (size_t at = 0; copy_out(code, at, instruction, sizeof instruction);
       at += sizeof instruction) {
    const uint64_t opcode = instruction[0] & OPCODE_MASK;
    if (opcode == WAIT || opcode == SIGNAL)
      return opcode == WAIT && has_loaded;
    has_loaded |= (opcode & ANY_FORM) == GLOBAL_LOAD;
  }
  return false;
}
