package rootcause

import (
	"fmt"
	"strings"

	"monitord/internal/alert"
	"monitord/internal/interval"
	"monitord/internal/profile"
)

// rankWindow is one of the two ranks of a comparison.
type rankWindow struct {
	member
	*timeline
	// window ends where the rank entered the collective.
	window interval.Span
	// The window is split among these.
	working, waiting, queued int64
	hostIdle                 interval.Spans
}

// comparison explains why one member entered a collective later than another.
type comparison struct {
	Settings
	slow, fast rankWindow
	// shift moves a time from the slow rank's clock to the fast one's.
	shift, delay int64
	tasks        []pair
	aligned      bool
}

// pair holds the corresponding events of the two ranks.
type pair struct{ slow, fast *event }

// pairingWindow is the number of the fast rank's events that are searched for each event of the slow rank.
// Beyond it, an equal name belongs to another layer.
const pairingWindow = 32

func (j *job) compare(slow, fast member) *comparison {
	c := &comparison{
		Settings: j.options.Settings, shift: fast.end() - slow.end(), delay: fast.duration - slow.duration,
		slow: rankWindow{member: slow, timeline: j.timelines.load(j.store, slow)},
		fast: rankWindow{member: fast, timeline: j.timelines.load(j.store, fast)},
	}
	c.tasks, c.aligned = c.pairBackwards(eventsBefore(c.slow.tasks, slow.start), eventsBefore(c.fast.tasks, fast.start))
	from := fast.start
	if earlier := eventsBefore(c.fast.tasks, fast.start); slow.getStep().hostOnly && len(earlier) > 0 {
		// With no kernels to pair, the ranks were aligned when they left the collective before.
		from, c.aligned = min(from, earlier[len(earlier)-1].end), true
	} else if len(c.tasks) > 0 {
		first := c.tasks[len(c.tasks)-1]
		from = min(from, first.fast.start, first.slow.start+c.shift)
	}
	c.slow.split(from - c.shift)
	c.fast.split(from)
	return c
}

// pairBackwards walks both lists backwards, pairing equal names until the ranks were aligned.
func (c *comparison) pairBackwards(slow, fast []event) (pairs []pair, aligned bool) {
	level := min(c.AlignedWithin.Nanoseconds(), c.delay/4)
	for i := len(slow) - 1; i >= 0; i-- {
		for j := len(fast) - 1; j >= max(len(fast)-pairingWindow, 0); j-- {
			if c.slow.names[slow[i].name] != c.fast.names[fast[j].name] {
				continue
			}
			p := pair{&slow[i], &fast[j]}
			if pairs = append(pairs, p); c.startGap(p) < level {
				return pairs, true
			}
			fast = fast[:j]
			break
		}
	}
	return pairs, false
}

func (c *comparison) startGap(p pair) int64 { return p.slow.start + c.shift - p.fast.start }

// split divides the device's time between from and the start of the collective.
func (w *rankWindow) split(from int64) {
	w.window = interval.Span{Start: from, End: w.start}
	var work, busy interval.Spans
	for _, task := range eventsBefore(w.tasks, w.window.End) {
		if task.end <= from {
			continue
		}
		span := interval.Span{Start: task.start, End: task.end}
		busy = busy.Extend(span)
		if task.kind != profile.Comm {
			work = work.Extend(span)
		}
	}
	w.working = int64(work.Within(w.window))
	w.waiting = int64(busy.Within(w.window)) - w.working
	for _, idle := range busy.Gaps(w.window, nil) {
		if next := len(eventsBefore(w.tasks, idle.End)); next < len(w.tasks) {
			if launch := w.findLaunch(&w.tasks[next]); launch != nil && launch.end < idle.End {
				launched := max(launch.end, idle.Start)
				w.queued += idle.End - launched
				idle.End = launched
			}
		}
		w.hostIdle = append(w.hostIdle, idle)
	}
	w.hostIdle = w.hostIdle.Union()
}

// excess splits the slow rank's extra time. The three results add up to delay.
func (c *comparison) excess() (device, host, waiting int64) {
	return c.slow.working + c.slow.queued - c.fast.working - c.fast.queued,
		int64(c.slow.hostIdle.Length() - c.fast.hostIdle.Length()), c.slow.waiting - c.fast.waiting
}

// countQueuedLaunches counts the slow rank's launches while the fast one waited, and
// those among them that waited for the device more than for the host.
func (c *comparison) countQueuedLaunches() (held, launches int) {
	tasks := eventsBefore(c.slow.tasks, c.slow.end())
	for i := len(eventsBefore(tasks, c.slow.start-c.delay)); i < len(tasks); i++ {
		launch := c.slow.findLaunch(&tasks[i])
		if launch == nil {
			continue
		}
		wait := tasks[i].start - launch.end
		if issuer := c.slow.findOperator(&tasks[i]); issuer != nil {
			wait -= max(launch.start-issuer.end, 0)
		}
		if launches++; wait > c.DeviceWait.Nanoseconds() {
			held++
		}
	}
	return held, launches
}

// describeDeviceCause describes what took longer, and returns a kernel's name if one explains it. A slow
// device slows all kernels by one factor, and then the kernel with the largest excess is not the cause.
func (c *comparison) describeDeviceCause() (text, kernel string) {
	extra, baseline := map[string]int64{}, map[string]int64{}
	var totalExtra, totalBaseline int64
	for _, p := range c.tasks {
		if name := c.slow.names[p.slow.name]; p.slow.kind != profile.Comm {
			more := p.slow.duration() - p.fast.duration()
			extra[name], baseline[name] = extra[name]+more, baseline[name]+p.fast.duration()
			totalExtra, totalBaseline = totalExtra+more, totalBaseline+p.fast.duration()
		}
	}
	device, _, _ := c.excess()
	name, most := findLargest(extra)
	if queued := c.slow.queued - c.fast.queued; 2*queued > device {
		return "its device idled " + formatDuration(queued) + " longer with work already launched", ""
	}
	if 2*totalExtra < device || most == 0 || baseline[name] == 0 {
		return "its device ran " + formatDuration(device) + " more work, not the same work more slowly", ""
	}
	slowdown := float64(most) / float64(baseline[name])
	if rest := totalBaseline - baseline[name]; rest > 0 && float64(totalExtra-most)/float64(rest) > slowdown/2 {
		return fmt.Sprintf("all its kernels take about %.2fx as long (+%s), and no single one explains it",
			1+float64(totalExtra)/float64(totalBaseline), formatDuration(totalExtra)), ""
	}
	return fmt.Sprintf("%s takes %.2fx as long (+%s)", name, 1+slowdown, formatDuration(most)), name
}

// describeHostIdle gives the slow rank's extra time with no work queued.
func (c *comparison) describeHostIdle() string {
	_, host, _ := c.excess()
	if c.slow.getStep().hostOnly {
		return "it spent " + formatDuration(host) + " longer outside communication"
	}
	return "its device idled " + formatDuration(host) + " longer with nothing launched"
}

// describeHostCause describes what the host did during that time, and returns the name
// of the range, call or operator that explains half of it, if any.
func (c *comparison) describeHostCause() (text, name string) {
	_, host, _ := c.excess()
	for _, level := range [][2][]event{
		{c.slow.ranges, c.fast.ranges}, {c.slow.calls, c.fast.calls}, {c.slow.operators, c.fast.operators},
	} {
		sums := map[string]int64{}
		c.slow.sumOverlapByName(sums, level[0], c.slow.hostIdle, 1)
		c.fast.sumOverlapByName(sums, level[1], c.fast.hostIdle, -1)
		if name, extra := findLargest(sums); extra > 0 && 2*extra > host {
			return c.describeHostIdle() + ", while the host spent " + formatDuration(extra) + " more in " + name, name
		}
	}
	return c.describeHostIdle() + ", and no single operator explains half of that", ""
}

// describeDifferences names the pairs that differ most in duration and in start.
func (c *comparison) describeDifferences(level string, pairs []pair) string {
	if len(pairs) == 0 {
		return ""
	}
	longer := func(p pair) int64 { return p.slow.duration() - p.fast.duration() }
	longest, latest := pairs[0], pairs[0]
	for _, p := range pairs {
		if longer(p) > longer(longest) {
			longest = p
		}
		if c.startGap(p) > c.startGap(latest) {
			latest = p
		}
	}
	return fmt.Sprintf(" %s: largest duration difference %s, %s; largest start difference %s, %s.", level,
		c.slow.names[longest.slow.name], formatDuration(longer(longest)), c.slow.names[latest.slow.name], formatDuration(c.startGap(latest)))
}

// filterBeforeLaunch returns the host's events until it launched the collective.
func (w *rankWindow) filterBeforeLaunch(events []event) []event {
	if index := len(eventsBefore(w.tasks, w.start)); index < len(w.tasks) {
		if launch := w.findLaunch(&w.tasks[index]); launch != nil {
			return eventsBefore(events, launch.start+1)
		}
	}
	return eventsBefore(events, w.start)
}

// isDeviceBound compares the device's excess with the host's. If they are within
// a factor of two, the share of launches that waited for the device decides.
func (c *comparison) isDeviceBound() bool {
	device, host, _ := c.excess()
	if queued, launches := c.countQueuedLaunches(); launches > 0 && 2*min(device, host) > max(device, host) {
		return float64(queued) > c.DeviceBoundShare*float64(launches)
	}
	return device > host
}

func (c *comparison) describeArrival() string {
	return fmt.Sprintf("Rank %d came %s after rank %d: ", c.slow.in.rank, formatDuration(c.delay), c.fast.in.rank)
}

// describe returns the verdict and its evidence.
func (c *comparison) describe() (verdict, text string) {
	deviceBound := c.isDeviceBound()
	if deviceBound {
		cause, _ := c.describeDeviceCause()
		verdict, text = deviceVerdict, cause+"."+c.describeDifferences("Device", c.tasks)
	} else {
		cause, _ := c.describeHostCause()
		operators, _ := c.pairBackwards(c.slow.filterBeforeLaunch(c.slow.operators), c.fast.filterBeforeLaunch(c.fast.operators))
		calls, _ := c.pairBackwards(c.slow.filterBeforeLaunch(c.slow.calls), c.fast.filterBeforeLaunch(c.fast.calls))
		verdict, text = hostVerdict, cause+"."+c.describeDifferences("Framework", operators)+c.describeDifferences("Launch", calls)
	}
	if queued, launches := c.countQueuedLaunches(); launches > 0 {
		text += fmt.Sprintf(" %d of its last %d launches waited for the device", queued, launches)
		if !deviceBound && 2*queued > launches {
			text += ", because the host had caught up by then"
		}
		text += "."
	}
	if !c.aligned {
		text += " The ranks could not be aligned: the delay began before the previous step."
	}
	return verdict, c.describeArrival() + text
}

// confirm returns the evidence for a verdict. It reports false if the collective
// shows another bound, or a delay that the slow rank did not cause. It names an
// operator or kernel only if the verdict does.
func (c *comparison) confirm(verdict Verdict) (prefix, text string, ok bool) {
	device, host, waiting := c.excess()
	deviceBound, hostOnly := c.isDeviceBound(), c.slow.getStep().hostOnly
	hasBound := verdict.Bound == alert.DeviceBound || verdict.Bound == alert.HostBound
	if waiting > device+host || hasBound && !hostOnly && deviceBound != (verdict.Bound == alert.DeviceBound) {
		return "", "", false
	}
	if !hasBound {
		prefix, text = c.describe()
		return prefix, text, true
	}
	text, name := c.describeHostCause()
	withoutName := c.describeHostIdle()
	if deviceBound {
		text, name = c.describeDeviceCause()
		withoutName = "its device worked " + formatDuration(device) + " longer"
	}
	namesCause := strings.Contains(strings.ToLower(name), strings.ToLower(verdict.Cause))
	if !namesCause && (name != "" || !deviceBound || !verdict.isAboutAllKernels()) {
		text = withoutName + " (cause: " + verdict.Cause + ")"
	}
	if verdict.Bound == alert.DeviceBound {
		return deviceVerdict, c.describeArrival() + text + ".", true
	}
	return hostVerdict, c.describeArrival() + text + ".", true
}
