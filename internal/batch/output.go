package batch

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"monitord/internal/config"
	"monitord/internal/report"
	"monitord/internal/report/page"
	"monitord/internal/report/tables"
	"monitord/internal/rootcause"
)

// output holds the directory of --output, and the collector of its tables.
type output struct {
	dir       string
	collector *rootcause.Collector
}

// newOutput creates the directory, so that an invalid one fails before the analysis.
func newOutput(c *config.Config) (*output, error) {
	if err := os.MkdirAll(c.Output, 0o750); err != nil {
		return nil, fmt.Errorf("--output: %w; name a writable directory", err)
	}
	return &output{c.Output, rootcause.NewCollector(c.TableOptions())}, nil
}

// write writes the tables and the report. It adds what the tables omit to doc.Notes.
func (o *output) write(doc *report.Document) error {
	results, err := o.collector.Results()
	if err != nil {
		return err
	}
	omissions, err := tables.Write(o.dir, results)
	if err != nil {
		return fmt.Errorf("--output: %w", err)
	}
	for _, omission := range omissions {
		doc.Notes = append(doc.Notes, omission.Path+": "+omission.Message)
	}
	var html bytes.Buffer
	if err := page.Write(&html, doc); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(o.dir, "report.html"), html.Bytes(), 0o640)
}
