// cubinet-ptx PTX_FILE SM THREADS SHARED_BYTES ARGUMENT...
//
// Runs one block. An argument is a number, or a file that stands for global memory and is written
// back.
#include <algorithm>
#include <cstdio>
#include <fstream>
#include <sstream>

#include "interpreter/program.hpp"

namespace {

std::map<std::string, std::string> files;

std::string read_file(const char *path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

bool is_mapped(const void *address, size_t bytes) {
  return std::ranges::any_of(files, [&](const auto &file) {
    const u64 offset = u64(address) - u64(file.second.data());
    return offset < file.second.size() && offset + bytes <= file.second.size();
  });
}

} // namespace

int main(int argc, char **argv) {
  if (argc < 5) {
    fputs("usage: cubinet-ptx PTX_FILE SM THREADS SHARED_BYTES ARGUMENT...\n", stderr);
    return 2;
  }
  Program program = parse(read_file(argv[1]));
  for (char **word = argv + 5; *word != nullptr; ++word)
    program.params.push_back(isdigit(**word) != 0 ? std::stoull(*word)
                                                  : u64((files[*word] = read_file(*word)).data()));
  const HostKernel kernel = {argv[1],
                             [](const void *own) { execute(*static_cast<const Program *>(own)); }};
  const Grid grid = {.kernel = &kernel,
                     .params = &program,
                     .blocks = {1, 1, 1},
                     .threads = unsigned(std::stoul(argv[3])),
                     .shared_bytes = std::stoul(argv[4]),
                     .target = std::stoi(argv[2]),
                     .is_mapped = is_mapped};
  if (const char *fault = run_grid(&grid)) {
    fprintf(stderr, "%s\n", fault);
    return 1;
  }
  for (const auto &[path, bytes] : files)
    std::ofstream(path, std::ios::binary) << bytes;
  return 0;
}
