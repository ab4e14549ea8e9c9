/* The sizes of a loop nest, as arrangement.py describes them. The renderer gives the constants. */

typedef struct {
  int64_t units, parts, grain, block, blocks, per_part;
  int64_t lines, length, kept_bytes, outer_depth, line_depth;
  int64_t start[OPERANDS], step[OPERANDS];
  int64_t loops[]; /* the outer ones, those over lines, and then each table's axis */
} Geometry;

INLINE const int64_t *line_loops(const Geometry *g) { return g->loops + g->outer_depth * (OPERANDS + 1); }
INLINE const int64_t *tables(const Geometry *g) { return line_loops(g) + g->line_depth * (OPERANDS + 1); }
