/* The sizes of a loop nest. The renderer gives the constants. */

typedef struct {
  int64_t tasks, grain, blocks, lines, length, scratch_bytes, row_depth, line_depth;
  int64_t step[OPERANDS];
  int64_t loops[]; /* those over rows, those over a row's lines, and then each table's axis */
} Geometry;

INLINE const int64_t *line_loops(const Geometry *g) { return g->loops + g->row_depth * (OPERANDS + 1); }
INLINE const int64_t *tables(const Geometry *g) { return line_loops(g) + g->line_depth * (OPERANDS + 1); }
