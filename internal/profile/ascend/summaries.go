package ascend

import (
	"cmp"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"monitord/internal/profile"
	"monitord/internal/profile/internal/jsonscan"
)

// totalEntry is the key of a sum among the operations.
const totalEntry = "Total Op Info"

// maxQuantity is above any real time, size or count in a summary, and keeps
// their conversion to nanoseconds and bytes from overflowing.
const maxQuantity = 1e12

// maxTransports is above the number of transports that an operation lists.
const maxTransports = 16

func isValidQuantity(value float64) bool { return value >= -maxQuantity && value <= maxQuantity }

func (d *decoder) readStepTimes(in io.Reader) error {
	s, err := openCSV(in, StepTimeColumns[Computing])
	if err != nil {
		return err
	}
	step := s.column("Step")
	var columns [len(StepTimeColumns)]int
	for i, header := range StepTimeColumns {
		if columns[i] = s.column(header); i <= Free {
			s.require(header)
		}
	}
	var rows chunkedList[StepTime]
	for s.next() {
		row := StepTime{Step: parseStep(s.number(step))}
		for i, column := range columns {
			text := s.number(column)
			if i > Free && (text == "" || text == notAvailable) {
				continue
			}
			value, err := strconv.ParseFloat(text, 64)
			if err != nil || !isValidQuantity(value) {
				s.fail(column, "is not a time in microseconds")
			}
			row.Microseconds[i] = value
		}
		rows.add(&d.budget, row, 0)
	}
	if s.err == nil {
		d.detail.StepTimes = rows.drain()
	}
	return s.err
}

// forEachMember calls visit for each member of an object. Null is an empty object.
func forEachMember(in *jsontext.Decoder, visit func(key string) error) error {
	token, err := in.ReadToken()
	if err != nil || token.Kind() == 'n' {
		return err
	}
	if token.Kind() != '{' {
		return fmt.Errorf("expected an object, found %.40s", token)
	}
	for {
		if token, err = in.ReadToken(); err != nil || token.Kind() == '}' {
			return err
		}
		if err := visit(token.String()); err != nil {
			return err
		}
	}
}

// forEachEntry walks a communication summary: steps, then p2p and collective, then entries.
func forEachEntry(source io.Reader, visit func(*jsontext.Decoder, Entry) error) error {
	limited := &io.LimitedReader{R: source, N: profile.MaxLine}
	in := jsontext.NewDecoder(limited, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	var lastKey string
	err := forEachMember(in, func(step string) error {
		return forEachMember(in, func(kind string) error {
			return forEachMember(in, func(key string) error {
				limited.N, lastKey = profile.MaxLine, key
				name, group, _ := strings.Cut(key, "@")
				if strings.HasPrefix(name, totalEntry) {
					return in.SkipValue()
				}
				return visit(in, Entry{Step: parseStep(step), Name: name, Group: group, PointToPoint: kind == "p2p"})
			})
		})
	})
	switch {
	case err == nil:
		return nil
	case limited.N == 0:
		return fmt.Errorf("entry %.80q is larger than %d MiB", lastKey, profile.MaxLine>>20)
	case lastKey == "":
		return describeJSONError(err)
	}
	return fmt.Errorf("after entry %.80q: %w", lastKey, describeJSONError(err))
}

// readQuantity reads a number, quoted or not, into target. With a nil target it skips the value.
func readQuantity(in *jsontext.Decoder, target *float64) error {
	if target == nil || in.PeekKind() == 'n' {
		return in.SkipValue()
	}
	number, err := in.ReadValue()
	if err != nil {
		return err
	}
	*target, err = strconv.ParseFloat(string(jsonscan.Value(number).Bare()), 64)
	if err != nil || !isValidQuantity(*target) {
		return fmt.Errorf("%.40s is out of range", number)
	}
	return nil
}

// readString returns the text of the next value. Null is the empty string.
func readString(in *jsontext.Decoder) (string, error) {
	value, err := in.ReadValue()
	return string(jsonscan.Value(value).Text()), err
}

// readPackets reads [count, milliseconds], and ignores further elements.
func readPackets(in *jsontext.Decoder) (packets Packets, err error) {
	if token, err := in.ReadToken(); err != nil || token.Kind() != '[' {
		return packets, cmp.Or(err, errors.New("expected an array of count and time"))
	}
	targets := [...]*float64{&packets.Count, &packets.Milliseconds, nil}
	for i := 0; in.PeekKind() != ']'; i++ {
		if err := readQuantity(in, targets[min(i, len(targets)-1)]); err != nil {
			return packets, err
		}
	}
	_, err = in.ReadToken()
	return packets, err
}

func (d *decoder) readOperations(source io.Reader) error {
	var operations chunkedList[Operation]
	err := forEachEntry(source, func(in *jsontext.Decoder, entry Entry) error {
		o := Operation{Entry: entry}
		err := forEachMember(in, func(key string) error {
			switch key {
			case "Communication Time Info":
				return forEachMember(in, func(key string) error { return o.readTime(in, key) })
			case "Communication Bandwidth Info":
				return forEachMember(in, func(name string) error {
					if len(o.Transports) >= maxTransports {
						return in.SkipValue()
					}
					t := o.transport(name)
					return forEachMember(in, func(key string) error { return t.read(in, key) })
				})
			}
			return in.SkipValue()
		})
		o.Transports = slices.Clone(o.Transports) // releases the unused capacity
		operations.add(&d.budget, o, o.extraSize())
		return err
	})
	if err == nil {
		d.detail.Operations = operations.drain()
	}
	return err
}

func (o *Operation) readTime(in *jsontext.Decoder, key string) error {
	var target *float64
	switch key {
	case "Start Timestamp(us)":
		number, err := in.ReadValue()
		o.Start, _ = jsonscan.Value(number).Micros() // a record with no start is rejected later
		return err
	case "Elapse Time(ms)":
		target = &o.Elapsed
	case "Transit Time(ms)":
		target = &o.Transit
	case "Wait Time(ms)":
		target = &o.Wait
	case "Synchronization Time(ms)":
		target = &o.Synchronization
	case "Idle Time(ms)":
		target = &o.Idle
	}
	return readQuantity(in, target)
}

func (t *Transport) read(in *jsontext.Decoder, key string) error {
	var target *float64
	switch key {
	case "Transit Size(MB)":
		target = &t.Megabytes
	case "Transit Time(ms)":
		target = &t.Milliseconds
	case "Bandwidth(GB/s)":
		target = &t.Bandwidth
	case "Large Packet Ratio":
		target = &t.LargePacketRatio
	case "Size Distribution":
		return forEachMember(in, func(key string) error {
			packets, err := readPackets(in)
			if size, parseErr := strconv.ParseFloat(key, 64); parseErr == nil && isValidQuantity(size) {
				t.count(size, packets)
			}
			return err
		})
	}
	return readQuantity(in, target)
}

func (d *decoder) readMatrix(source io.Reader) error {
	var links chunkedList[MatrixLink]
	err := forEachEntry(source, func(in *jsontext.Decoder, entry Entry) error {
		return forEachMember(in, func(ranks string) error {
			from, to, _ := strings.Cut(ranks, "-")
			link := MatrixLink{Entry: entry, From: parseRank(from), To: parseRank(to)}
			err := forEachMember(in, func(key string) (err error) {
				switch key {
				case "Transit Size(MB)":
					err = readQuantity(in, &link.Megabytes)
				case "Transit Time(ms)":
					err = readQuantity(in, &link.Milliseconds)
				case "Transport Type":
					link.Transport, err = readString(in)
				case "Op Name":
					link.Operation, err = readString(in)
				default:
					err = in.SkipValue()
				}
				return err
			})
			if min(link.From, link.To) != profile.Unknown {
				links.add(&d.budget, link, link.extraSize())
			}
			return err
		})
	})
	if err == nil {
		d.detail.Matrix = links.drain()
	}
	return err
}
