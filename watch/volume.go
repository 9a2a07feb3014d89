package watch

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

const (
	volumeInterval = 30 * time.Second
	// fillWarningHorizon is the predicted time until a volume is full below which a warning is given.
	fillWarningHorizon = time.Hour
	// A volume with this much free capacity is not low, whatever its size.
	sufficientBytes, sufficientInodes = 10 << 30, 1 << 20
)

// capacity is the free and the total amount of bytes or inodes.
type capacity struct{ free, total float64 }

// volumeUsage is one reading of a volume.
type volumeUsage struct {
	at            time.Time
	bytes, inodes capacity
}

func measureVolume(fd int, now time.Time) volumeUsage {
	var st unix.Statfs_t
	if unix.Fstatfs(fd, &st) != nil {
		return volumeUsage{}
	}
	block := float64(st.Bsize)
	return volumeUsage{now, capacity{float64(st.Bavail) * block, float64(st.Blocks) * block}, capacity{float64(st.Ffree), float64(st.Files)}}
}

// volume tracks the free capacity of one file system.
type volume struct {
	measuredAt time.Time
	// readings holds the last five minutes, so that one checkpoint does not dominate the rate.
	readings []volumeUsage
	// warned is set while a warning is active for path.
	warned bool
	path   string
}

// addReading records a reading, and returns the resulting warning or nil.
func (v *volume) addReading(u volumeUsage) error {
	const kept = 10
	v.readings = append(v.readings[max(0, len(v.readings)-kept+1):], u)
	old := u
	if len(v.readings) == kept {
		old = v.readings[0]
	}
	elapsed := u.at.Sub(old.at)
	switch {
	case u.bytes.isLow(old.bytes, elapsed, sufficientBytes):
		return fmt.Errorf("the volume is filling: %.1f GiB of %.1f are free; delete old profiler output or profile less", u.bytes.free/(1<<30), u.bytes.total/(1<<30))
	case u.inodes.isLow(old.inodes, elapsed, sufficientInodes):
		return fmt.Errorf("the volume is filling: %.0f inodes of %.0f are free; delete old profiler output or profile less", u.inodes.free, u.inodes.total)
	}
	return nil
}

// isLow reports whether under 5% is free, or under 25% that will be used within fillWarningHorizon.
func (c capacity) isLow(old capacity, elapsed time.Duration, sufficient float64) bool {
	if c.free < min(c.total/20, sufficient) {
		return true
	}
	return elapsed > 0 && c.free < c.total/4 && c.free < (old.free-c.free)*float64(fillWarningHorizon)/float64(elapsed)
}
