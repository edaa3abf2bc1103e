// Where a thread is in its launch.

enum { THREADS = 256, LANES = 32, WARPS = THREADS / LANES };

struct Place {
  uint block;
  // Within the block.
  uint index;
  uint warp;
  uint lane;
  SHARED uchar* workspace;
};

INLINE Place place_of(uint block, uint index, SHARED uchar* workspace) {
  const Place place = {block, index, index / LANES, index % LANES, workspace};
  return place;
}
