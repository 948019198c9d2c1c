//! Aligns rows of text in columns.

/// Columns only ever widen, so that a long table can be rendered a page at a time.
pub struct TableWriter {
    widths: Vec<usize>,
    /// A longer cell shifts the rest of its own row, and no other row.
    max_width: usize,
    /// The text shown in an empty cell.
    filler: &'static str,
}

impl TableWriter {
    pub fn new(max_width: usize, filler: &'static str) -> Self {
        Self {
            widths: Vec::new(),
            max_width,
            filler,
        }
    }

    pub fn render(&mut self, rows: &[Vec<String>]) -> String {
        for row in rows {
            self.widths.resize(self.widths.len().max(row.len()), 1);
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().clamp(*width, self.max_width);
            }
        }
        let pad = |(cell, &width): (&String, &usize)| {
            let text = if cell.is_empty() { self.filler } else { cell };
            format!("{text:width$}  ")
        };
        let line = |row: &Vec<String>| {
            let padded: String = row.iter().zip(&self.widths).map(pad).collect();
            format!("{}\n", padded.trim_end())
        };
        rows.iter().map(line).collect()
    }
}
