package join

import (
	"cmp"
	"iter"
	"slices"
)

const (
	pageSize = 32
	// packThreshold is the PendingCount above which entries behind the head of a queue are packed, to a third
	// of their size.
	packThreshold = 4096
)

// Page holds up to pageSize pending entries in arrival order. Entries are saved per page, so that the cost of
// a commit depends on the changes and not on the backlog's size.
type Page struct {
	Number  int64    `cbor:"Number"`
	Entries []*entry `cbor:"Entries"`

	changed bool
}

// backlog holds the pages, by number. Only the last may be empty.
type backlog []*Page

func (b *backlog) add(e *entry) {
	if n := len(*b); n == 0 {
		*b = append(*b, new(Page))
	} else if last := (*b)[n-1]; len(last.Entries) >= pageSize {
		*b = append(*b, &Page{Number: last.Number + 1, Entries: make([]*entry, 0, pageSize)})
	}
	e.page = (*b)[len(*b)-1]
	e.page.Entries, e.page.changed = append(e.page.Entries, e), true
}

func (b *backlog) remove(e *entry) {
	page, index := e.page, slices.Index(e.page.Entries, e)
	page.Entries, page.changed = slices.Delete(page.Entries, index, index+1), true
	if len(page.Entries) == 0 && page != (*b)[len(*b)-1] {
		index, _ = slices.BinarySearchFunc(*b, page.Number, func(p *Page, number int64) int { return cmp.Compare(p.Number, number) })
		*b = slices.Delete(*b, index, index+1)
	}
}

// Pages yields the pages in order, each with whether it has changed since it was last yielded or restored.
func (j *Joiner) Pages() iter.Seq2[*Page, bool] {
	return func(yield func(*Page, bool) bool) {
		for _, page := range j.backlog {
			changed := page.changed
			if page.changed = false; len(page.Entries) > 0 && !yield(page, changed) {
				return
			}
		}
	}
}

// Restore adds a saved page to a decoded Joiner. Pages must be restored in order.
func (j *Joiner) Restore(page *Page) {
	j.backlog = append(j.backlog, page)
	for _, e := range page.Entries {
		e.page = page
		j.enqueue(j.getOrAddRank(e.Rank), e)
	}
}

// pack moves the collectives to Packed. It copies the summary, which the caller may still hold.
func (e *entry) pack() {
	if len(e.Summary.Collectives) == 0 {
		return
	}
	withoutCollectives := *e.Summary
	e.Packed, _ = withoutCollectives.Collectives.MarshalBinary() // It cannot fail.
	e.Summary, withoutCollectives.Collectives = &withoutCollectives, nil
}

func (e *entry) unpack() {
	if e.Packed != nil {
		_ = e.Summary.Collectives.UnmarshalBinary(e.Packed) // pack produced these bytes.
		e.Packed = nil
	}
}
