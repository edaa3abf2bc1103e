// Where a thread is in its launch.

enum { THREADS = 256, LANES = 32, WARPS = THREADS / LANES };

struct ThreadId {
  uint block;
  // The thread's index within the block.
  uint index;
  uint warp;
  uint lane;
  SHARED uchar* workspace;
};

INLINE ThreadId place_of(uint block, uint index, SHARED uchar* workspace) {
  const ThreadId tid = {block, index, index / LANES, index % LANES, workspace};
  return tid;
}
