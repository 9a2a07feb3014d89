package report

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"monitord/internal/profile"
)

// maxTransports limits the distinct transports per feed. Further ones are not reported.
const maxTransports = 16

// Transport is the traffic of all ranks over one type of link.
type Transport struct {
	Transport string `json:"transport"`
	Bytes     int64  `json:"bytes"`
	TransitMs Value  `json:"transit_ms,omitzero"`
	// Bandwidth is Bytes over the transit time, which excludes waiting.
	Bandwidth Value `json:"bandwidth_gb_s,omitzero"`
}

type transportTotals struct {
	Bytes   int64         `cbor:"Bytes"`
	Transit time.Duration `cbor:"Transit"`
}

// addLinks adds a rank's totals per transport. Its links to single peers would repeat them.
func (f *feedTotals) addLinks(links []profile.Link) {
	for _, link := range links {
		totals, isKnown := f.Transports[link.Transport]
		if link.To != profile.Unknown || link.Bytes <= 0 || !isKnown && len(f.Transports) >= maxTransports {
			continue
		}
		if f.Transports == nil {
			f.Transports = make(map[string]transportTotals)
		}
		totals.Bytes += link.Bytes
		totals.Transit += link.Transit
		f.Transports[link.Transport] = totals
	}
}

// listTransports returns the transports sorted by descending bytes.
func (f *feedTotals) listTransports() []Transport {
	var rows []Transport
	for _, name := range slices.Sorted(maps.Keys(f.Transports)) {
		totals := f.Transports[name]
		rows = append(rows, Transport{
			Transport: name, Bytes: totals.Bytes, TransitMs: nanosToMillis(float64(totals.Transit)),
			Bandwidth: Value(float64(totals.Bytes) / float64(totals.Transit)),
		})
	}
	slices.SortStableFunc(rows, func(a, b Transport) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return rows
}

func (p *printer) printTransports(transports []Transport) {
	if len(transports) == 0 {
		return
	}
	p.printHeading("Link traffic over all ranks (waiting excluded)")
	var rows [][]string
	for _, t := range transports {
		rows = append(
			rows,
			[]string{t.Transport, (Value(t.Bytes) / 1e9).String(), t.TransitMs.String(), t.Bandwidth.String()},
		)
	}
	p.printTable([]string{"<transport", "GB", "transit ms", "GB/s"}, rows)
}
