package model

import (
	"encoding/binary"
	"errors"
	"time"

	"monitord/internal/profile"
)

// The header byte of an encoded collective holds its Op and a presence flag for each optional field. An
// absent field is derived from the previous collective of the same group. A send or receive always encodes
// its peer.
const (
	opMask   = 0x1f
	hasGroup = 0x20
	hasBytes = 0x40
	hasSeq   = 0x80
)

// groupCacheSize is the number of groups whose previous collective is cached for delta encoding.
const groupCacheSize = 8

var errCorruptCollectives = errors.New("corrupt encoding of collectives")

// expectedSeq returns the sequence number that is implied after last when hasSeq is clear.
func expectedSeq(last *Collective) int64 {
	if last.Seq == profile.NoSeq {
		return profile.NoSeq
	}
	return last.Seq + 1
}

// MarshalBinary delta-encodes the collectives, in about nine bytes each.
func (collectives Collectives) MarshalBinary() ([]byte, error) {
	out := binary.AppendUvarint(make([]byte, 0, 16+10*len(collectives)), uint64(len(collectives)))
	var recent [groupCacheSize]Collective
	var previous Collective
	for _, c := range collectives {
		last, head := &recent[c.Group%groupCacheSize], len(out)
		out = append(out, byte(c.Op)&opMask)
		if c.Group != previous.Group {
			out[head] |= hasGroup
			out = binary.AppendVarint(out, int64(c.Group))
		}
		if c.Bytes != last.Bytes {
			out[head] |= hasBytes
			out = binary.AppendVarint(out, c.Bytes)
		}
		if c.Seq != expectedSeq(last) {
			out[head] |= hasSeq
			out = binary.AppendVarint(out, c.Seq)
		}
		if c.Op.PointToPoint() {
			out = binary.AppendVarint(out, int64(c.Peer))
		}
		out = binary.AppendVarint(out, c.End-previous.End)
		out = binary.AppendVarint(out, int64(c.Duration))
		*last, previous = c, c
	}
	return out, nil
}

// UnmarshalBinary is the inverse of MarshalBinary.
func (collectives *Collectives) UnmarshalBinary(in []byte) error {
	count, n := binary.Uvarint(in)
	if n <= 0 || count > uint64(len(in)/3) {
		return errCorruptCollectives
	}
	in = in[n:]
	corrupt := false
	next := func() int64 {
		value, n := binary.Varint(in)
		corrupt = corrupt || n <= 0
		in = in[max(n, 0):]
		return value
	}
	*collectives = nil
	if count > 0 {
		*collectives = make(Collectives, count)
	}
	var recent [groupCacheSize]Collective
	var previous Collective
	for i := range *collectives {
		if len(in) == 0 {
			return errCorruptCollectives
		}
		head := in[0]
		in = in[1:]
		c := Collective{Op: profile.Op(head & opMask), Group: previous.Group}
		if head&hasGroup != 0 {
			c.Group = uint16(next())
		}
		last := &recent[c.Group%groupCacheSize]
		c.Bytes, c.Seq = last.Bytes, expectedSeq(last)
		if head&hasBytes != 0 {
			c.Bytes = next()
		}
		if head&hasSeq != 0 {
			c.Seq = next()
		}
		if c.Op.PointToPoint() {
			c.Peer = uint32(next())
		}
		c.End = previous.End + next()
		c.Duration = time.Duration(next())
		(*collectives)[i], *last, previous = c, c, c
	}
	if corrupt {
		return errCorruptCollectives
	}
	return nil
}
