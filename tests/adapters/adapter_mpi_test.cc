// The MPI adapter, under mpirun with any number of ranks.
#include "mha/adapters/mpi.h"
#include "tests/support/decode_layer_ranks.h"
#include "tests/support/failing_malloc.h"
#include "tests/support/training_layer_case.h"

namespace mha_test {
namespace {

class Mpi : public BackendTest {
 protected:
  Mpi() { EXPECT_EQ(mha_mpi_adapter_init(ctx, MPI_COMM_WORLD, &adapter), MHA_OK); }
  ~Mpi() override { mha_mpi_adapter_destroy(&adapter); }

  mha_mpi_adapter adapter{};
};
MHA_ON_EVERY_BACKEND(Mpi);

TEST_P(Mpi, RanksGiveTheResultOfOne) {
  ASSERT_GT(adapter.collective.size, 1);
  expect_ranks_to_match_one(this, &adapter.collective);
}

TEST_P(Mpi, RanksDecodeAsOne) { expect_ranks_to_decode(*this, &adapter.collective, false); }

TEST_P(Mpi, TwoDataByTwoTensorRanksDrawTheirPartsOfOneMask) {
  if (adapter.collective.size != 4) GTEST_SKIP() << "needs 4 ranks";
  const int64_t data_rank = adapter.collective.rank / 2;
  MPI_Comm pair = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, static_cast<int>(data_rank), 0, &pair);
  mha_mpi_adapter tensor_ranks;
  ASSERT_TRUE(ok(mha_mpi_adapter_init(ctx, pair, &tensor_ranks)));
  const LayerSetup setup = LayerSetup(MHA_F32, 16, 2, 2, 8).shape(2, 9).dropout(0.5F, 0.5F);
  const LayerCase whole(this, setup);
  LayerCase part(this, setup, &tensor_ranks.collective);
  part.args.x = mha_tensor_slice(part.args.x, 0, data_rank, 1);
  part.args.out = mha_tensor_slice(part.args.out, 0, data_rank, 1);
  part.args.batch_offset = data_rank;
  EXPECT_TRUE(ok(whole.forward()));
  EXPECT_TRUE(ok(part.forward()));
  EXPECT_TRUE(
      is_near(read(part.args.out), read(mha_tensor_slice(whole.args.out, 0, data_rank, 1)), 1e-5));
  mha_mpi_adapter_destroy(&tensor_ranks);
  MPI_Comm_free(&pair);
}

TEST_P(Mpi, AFailureCarriesMpisMessage) {
  mha_mpi_adapter spare;
  EXPECT_TRUE(refuses(mha_mpi_adapter_init(ctx, MPI_COMM_NULL, &spare), "communicator"));

  // MPI reports the use of a null communicator through the world's handler.
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
  MPI_Comm live = adapter.communicator;
  adapter.communicator = MPI_COMM_NULL;
  EXPECT_TRUE(refuses(mha_collective_all_reduce(ctx, &adapter.collective, output(MHA_BF16, {8})),
                      "communicator", MHA_COLLECTIVE_ERROR));
  adapter.communicator = live;
}

// The second time round, the adapter has a smaller buffer to give up.
TEST_P(Mpi, ASumWorksAfterOneThatFoundNoHostMemory) {
  if (!FailingMalloc::kIsAvailable) GTEST_SKIP() << "replacing malloc needs glibc";
  for (const int64_t count : {8, 64}) {
    const mha_tensor ones = output_of(MHA_BF16, Array::full({count}, 1));
    mha_status status = MHA_OK;
    {
      const FailingMalloc failing(0);
      status = mha_collective_all_reduce(ctx, &adapter.collective, ones);
    }
    EXPECT_TRUE(refuses(status, "host memory", MHA_COLLECTIVE_ERROR));
    ASSERT_TRUE(ok(mha_collective_all_reduce(ctx, &adapter.collective, ones)));
    EXPECT_TRUE(near(ones, std::vector<double>(count, adapter.collective.size)));
  }
}

}  // namespace
}  // namespace mha_test

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  testing::InitGoogleTest(&argc, argv);
  const int result = RUN_ALL_TESTS();
  MPI_Finalize();
  return result;
}
