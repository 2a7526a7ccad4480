#include <zip.h>

#include <cmath>
#include <ctime>

#include "runtime/base/json.h"
#include "runtime/base/text.h"
#include "runtime/io/convert.h"
#include "runtime/io/files.h"
#include "runtime/io/safetensors.h"
#include "runtime/testing/helpers.h"

namespace lockstep::runtime {
namespace {

using plan::DType;
using testing::ElementsAre;

TEST(AtomicFile, AppearsWholeOrNotAtAll) {
  const std::filesystem::path path = WriteTestFile("file", "old");
  {
    auto abandoned = AtomicFile::Create(path);
    ASSERT_OK(abandoned);
    ASSERT_OK(abandoned->Append(AsBytes(std::string(1 << 20, 'x'))));
  }
  EXPECT_EQ(ReadFile(path), "old");
  ASSERT_OK(WriteFileAtomically(path, "new"));
  EXPECT_EQ(ReadFile(path), "new");
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(path.parent_path())), 1);
  EXPECT_ERROR(WriteFileAtomically(TestPath("absent/file"), ""), "absent/file: No such file");
  EXPECT_ERROR(WriteFileAtomically(path.parent_path(), ""), "it is a folder");
}

TEST(Text, StaysText) {
  EXPECT_EQ(Printable("a\x1b[2J\né\xc2\x9b\xff"), "a[2Jé\ufffd");
  EXPECT_EQ(JsonText("\"\\\né\xff"), R"("\"\\\né)"
                                     "\ufffd\"");
  EXPECT_EQ(JsonText(JsonNumber(0.1)), "0.1");
  EXPECT_EQ(JsonText(JsonNumber(NAN)), R"("NaN")");
  EXPECT_EQ(FormatCount(-123456), "-123,456");
}

TEST(Convert, KeepsValuesOrSaysWhyNot) {
  const Tensor doubles = MakeTensor<double>(DType::F64, {2}, {0.1, -3});
  EXPECT_THAT(ValuesOf<float>(Convert(doubles.view(), DType::F32)->bytes), ElementsAre(0.1F, -3));
  EXPECT_ERROR(Convert(doubles.view(), DType::I64),
               "float64 where int64 is needed, and its value 0.1");
  EXPECT_ERROR(Convert(MakeTensor<double>(DType::F64, {}, {1e300}).view(), DType::F32), "1e+300");
  EXPECT_THAT(ValuesOf<int64_t>(
                  Convert(MakeTensor<uint8_t>(DType::U8, {2}, {7, 255}).view(), DType::I64)->bytes),
              ElementsAre(7, 255));
  EXPECT_ERROR(Convert(Longs({2}, {1, 300}).view(), DType::U8), "300");
  EXPECT_ERROR(Convert(Longs({1}, {2}).view(), DType::Bool), "value 2");
  EXPECT_ERROR(Convert(Longs({1}, {16777217}).view(), DType::F32), "16777217");
  EXPECT_EQ(FirstElement(MakeTensor<uint16_t>(DType::F16, {}, {0xc100}).view()), -2.5);
  EXPECT_EQ(FirstElement(MakeTensor<uint16_t>(DType::BF16, {}, {0xc020}).view()), -2.5);
}

TEST(Safetensors, RoundTrips) {
  TensorSet set;
  set.Keep("a \"flag\"\n", MakeTensor<uint8_t>(DType::Bool, {3}, {1, 0, 1}));
  set.Keep("empty", Floats({2, 0}, {}));
  set.Keep("scalar", Longs({}, {-7}));
  ASSERT_OK(WriteSafetensors(TestPath("file"), set.tensors));
  const auto file = TensorFile::Open(TestPath("file"));
  ASSERT_OK(file);
  ASSERT_EQ(NamesOf(file->tensors()), NamesOf(set.tensors));
  for (const auto& [name, tensor] : file->tensors()) {
    EXPECT_EQ(tensor.dtype, set.tensors[name].dtype);
    EXPECT_EQ(tensor.shape, set.tensors[name].shape);
    EXPECT_EQ(AsText(tensor.bytes), AsText(set.tensors[name].bytes));
  }
  const std::string whole = ReadFile(TestPath("file"));
  for (size_t length = 0; length < whole.size(); ++length) {
    EXPECT_FALSE(TensorFile::Open(WriteTestFile("cut", whole.substr(0, length))).ok()) << length;
  }
}

absl::StatusOr<TensorFile> OpenWithEntry(const std::string& entry) {
  const std::string header = R"({"x":)" + entry + "}";
  const uint64_t length = header.size();
  return TensorFile::Open(WriteTestFile(
      "file", std::string(AsText(std::as_bytes(std::span(&length, 1)))) + header + "\xff\xff\1\1"));
}

TEST(Safetensors, DistrustsTheHeader) {
  EXPECT_ERROR(OpenWithEntry(R"({"dtype":"F32","shape":[2],"data_offsets":[0,8]})"), "cut short");
  EXPECT_ERROR(OpenWithEntry(R"({"dtype":"F32","shape":[2],"data_offsets":[0,4]})"),
               "tensor 'x': its shape [2] does not match its 4 bytes");
  EXPECT_ERROR(
      OpenWithEntry(R"({"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]})"),
      "does not match");
  EXPECT_ERROR(OpenWithEntry(R"({"dtype":"U8","shape":[-1],"data_offsets":[1,0]})"), "malformed");
  EXPECT_ERROR(OpenWithEntry(R"({"dtype":"C64","shape":[],"data_offsets":[0,4]})"), "'C64'");
  EXPECT_ERROR(OpenWithEntry("3"), "malformed");
  EXPECT_ERROR(OpenWithEntry("{"), "not valid JSON");
  EXPECT_ERROR(OpenWithEntry(std::string(100'000, '[') + std::string(100'000, ']')), "nested");

  const auto wide = OpenWithEntry(R"({"dtype":"U16","shape":[2],"data_offsets":[0,4]})");
  ASSERT_OK(wide);
  EXPECT_THAT(ValuesOf<int32_t>(wide->tensors().at("x").bytes), ElementsAre(65535, 257));
}

TEST(Safetensors, ReadsALongHeaderInLinearTime) {
  const Tensor one = Floats({1}, {1});
  const auto seconds_to_open = [&](int count) {
    TensorMap tensors;
    for (int i = 0; i < count; ++i) tensors[std::to_string(i)] = one.view();
    EXPECT_TRUE(WriteSafetensors(TestPath("file"), tensors).ok());
    const std::clock_t start = std::clock();
    EXPECT_EQ(TensorFile::Open(TestPath("file"))->tensors().size(), tensors.size());
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  };
  // Quadratic time would be 256 times as long.
  EXPECT_LT(seconds_to_open(48'000), 80 * seconds_to_open(3'000));
}

// Writes an archive whose one array, x, has the given header and the bytes 1 to 12.
std::filesystem::path WriteNpz(const std::string& descr, const std::string& fortran,
                               const std::string& shape, int32_t method = ZIP_CM_STORE) {
  const std::string dict =
      "{'descr': " + descr + ", 'fortran_order': " + fortran + ", 'shape': " + shape + ", }\n";
  const std::string npy = std::string("\x93NUMPY\1\0", 8) + static_cast<char>(dict.size()) + '\0' +
                          dict + "\1\2\3\4\5\6\7\10\11\12\13\14";
  zip_t* archive = zip_open(TestPath("file.npz").c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  zip_file_add(archive, "x.npy", zip_source_buffer(archive, npy.data(), npy.size(), 0), 0);
  zip_set_file_compression(archive, 0, method, 0);
  zip_close(archive);
  return TestPath("file.npz");
}

TEST(Npz, MapsStoredArraysAndInflatesCompressedOnes) {
  for (const int32_t method : {ZIP_CM_STORE, ZIP_CM_DEFLATE}) {
    const auto file = TensorFile::Open(WriteNpz("'<i2'", "False", "(2, 3)", method));
    ASSERT_OK(file);
    const TensorView& x = file->tensors().at("x");
    EXPECT_THAT(x.shape, ElementsAre(2, 3));
    EXPECT_THAT(ValuesOf<int16_t>(x.bytes), ElementsAre(0x201, 0x403, 0x605, 0x807, 0xa09, 0xc0b));
    const auto mapped = file->mapping().bytes();
    EXPECT_EQ(x.bytes.data() >= mapped.data() && x.bytes.data() < mapped.data() + mapped.size(),
              method == ZIP_CM_STORE);
  }
}

TEST(Npz, ConvertsFortranOrderAndBigEndian) {
  const auto file = TensorFile::Open(WriteNpz("'>i2'", "True", "(2, 3)", ZIP_CM_DEFLATE));
  ASSERT_OK(file);
  EXPECT_THAT(ValuesOf<int16_t>(file->tensors().at("x").bytes),
              ElementsAre(0x102, 0x506, 0x90a, 0x304, 0x708, 0xb0c));
}

TEST(Npz, RefusesWhatItCannotRead) {
  EXPECT_ERROR(TensorFile::Open(WriteNpz("'|O'", "False", "(3,)")), "array 'x': it holds pickled");
  EXPECT_ERROR(TensorFile::Open(WriteNpz("'<U1'", "False", "(3,)")), "'<U1' is not supported");
  EXPECT_ERROR(TensorFile::Open(WriteNpz("[('a', '<f4')]", "False", "(3,)")), "structured");
  EXPECT_ERROR(TensorFile::Open(WriteNpz("'<f4'", "False", "(4,)")), "does not match");
  EXPECT_ERROR(TensorFile::Open(WriteNpz("'<f4'", "False", "(-3, -1)")), "does not match");

  const std::string good = ReadFile(WriteNpz("'<f4'", "False", "(3,)", ZIP_CM_DEFLATE));
  EXPECT_ERROR(TensorFile::Open(WriteTestFile("cut", good.substr(0, 90))), "cut short");
  std::string flipped = good;
  flipped[good.find("PK\1\2") - 4] ^= 1;
  EXPECT_ERROR(TensorFile::Open(WriteTestFile("flipped", flipped)), "damaged");

  std::string stored = ReadFile(WriteNpz("'<f4'", "False", "(3,)"));
  stored[stored.find("PK\1\2") - 4] ^= 1;
  EXPECT_ERROR(TensorFile::Open(WriteTestFile("stored", stored)), "it is damaged (CRC error)");
}

}  // namespace
}  // namespace lockstep::runtime
