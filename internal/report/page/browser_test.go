package page_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	phoneWidth   = 390
	desktopWidth = 1280
	waitTimeout  = 40 * time.Second
)

// stopBrowser is set by startBrowser.
var stopBrowser = func() {}

func TestMain(m *testing.M) {
	defer func() { stopBrowser() }()
	m.Run()
}

// startBrowser starts the headless Chromium that all tests share. It returns a nil context if none is installed.
var startBrowser = sync.OnceValues(func() (context.Context, error) {
	var path string
	for _, name := range []string{"google-chrome", "chromium-browser", "chromium"} {
		if found, err := exec.LookPath(name); err == nil {
			path = found
		}
	}
	if path == "" {
		return nil, nil
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), chromedp.WSURLReadTimeout(2*time.Minute))
	allocator, cancelAllocator := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, cancelBrowser := chromedp.NewContext(allocator)
	stopBrowser = func() {
		cancelBrowser()
		cancelAllocator()
	}
	return ctx, chromedp.Do(ctx)
})

// tab is a browser tab. Its test fails on any script error or content security policy violation.
type tab struct {
	t   *testing.T
	ctx context.Context

	mu               sync.Mutex
	requests, errors []string
}

func newTab(t *testing.T) *tab {
	t.Helper()
	browser, err := startBrowser()
	require.NoError(t, err)
	if browser == nil {
		t.Skip("no chromium on PATH: the page is not tested in a browser")
	}
	b := &tab{t: t}
	ctx, closeTab := chromedp.NewContext(browser, chromedp.WithListener(b.recordEvent))
	ctx, cancel := context.WithTimeout(ctx, 4*time.Minute)
	b.ctx = ctx
	t.Cleanup(func() {
		closeTab()
		cancel()
		b.mu.Lock()
		defer b.mu.Unlock()
		assert.Empty(t, b.errors)
	})
	b.setWidth(desktopWidth)
	return b
}

func (browser *tab) recordEvent(event any) {
	browser.mu.Lock()
	defer browser.mu.Unlock()
	switch e := event.(type) {
	case *network.EventRequestWillBeSent:
		browser.requests = append(browser.requests, e.Request.URL)
	case *runtime.EventExceptionThrown:
		browser.errors = append(browser.errors, e.ExceptionDetails.Exception.Description)
	case *log.EventEntryAdded:
		if e.Entry.Source == log.EntrySourceSecurity {
			browser.errors = append(browser.errors, e.Entry.Text)
		}
	}
}

func (browser *tab) requestedURLs() []string {
	browser.mu.Lock()
	defer browser.mu.Unlock()
	return slices.Clone(browser.requests)
}

func (browser *tab) run(actions ...chromedp.Action[chromedp.Void]) {
	browser.t.Helper()
	require.NoError(browser.t, chromedp.Do(browser.ctx, actions...))
}

func (browser *tab) setWidth(width int64) { browser.run(chromedp.EmulateViewport(width, 844)) }

// evaluate returns the value of a JavaScript expression, which is formatted with args.
func evaluate[T any](browser *tab, format string, args ...any) T {
	browser.t.Helper()
	awaitPromise := func(params *runtime.EvaluateParams) { params.AwaitPromise = new(true) }
	result, err := chromedp.Run(browser.ctx, chromedp.Evaluate[T](fmt.Sprintf(format, args...), awaitPromise))
	require.NoError(browser.t, err)
	return result
}

// execute runs JavaScript statements, which may use await.
func (browser *tab) execute(format string, args ...any) {
	browser.t.Helper()
	evaluate[bool](browser, "(async () => { %s; return true; })()", fmt.Sprintf(format, args...))
}

// refresh polls the server now, and returns once the page is updated.
func (browser *tab) refresh() { browser.execute("await poll()") }

// setFragment navigates within the page, and returns once the view is rendered.
func (browser *tab) setFragment(fragment string) {
	browser.t.Helper()
	browser.execute(`const changed = new Promise(resolve => addEventListener('hashchange', resolve, {once: true}));
		location.hash = %q; await changed; if (!savedReport) await poll()`, fragment)
}

// getText returns the rendered text of the first element that matches selector.
func (browser *tab) getText(selector string) string {
	browser.t.Helper()
	return evaluate[string](browser, "document.querySelector(%q).innerText", selector)
}

// getColumn returns the cells of the table column with the given title, in the card with the given title.
func (browser *tab) getColumn(card, column string) []string {
	browser.t.Helper()
	selector := fmt.Sprintf(`section[data-key=%q] td[data-label=%q]`, card, column)
	return evaluate[[]string](browser, "[...document.querySelectorAll(%q)].map(cell => cell.innerText)", selector)
}

// waitForText waits until the page shows each of texts.
func (browser *tab) waitForText(texts ...string) {
	browser.t.Helper()
	require.EventuallyWithT(browser.t, func(c *assert.CollectT) {
		actual, err := chromedp.Run(browser.ctx, chromedp.Evaluate[string]("document.body.innerText"))
		assert.NoError(c, err)
		for _, text := range texts {
			assert.Contains(c, actual, text)
		}
	}, waitTimeout, 20*time.Millisecond)
}

// activate focuses the first link or button that contains text, and presses Enter.
func (browser *tab) activate(text string) {
	browser.t.Helper()
	browser.execute("[...document.querySelectorAll('a, button')].find(node => node.innerText.includes(%q)).focus()", text)
	browser.run(chromedp.KeyEvent("\r"))
}

// canvasLabel is text that was drawn on a canvas, with its bounding box in CSS pixels.
type canvasLabel struct {
	Text                     string
	Left, Right, Top, Bottom float64
}

// getCanvasLabels repaints the canvas with the given key, and returns the text on it.
func (browser *tab) getCanvasLabels(key string) []canvasLabel {
	browser.t.Helper()
	return evaluate[[]canvasLabel](browser, `(canvas => {
		const context = canvas.getContext('2d'), labels = [];
		context.fillText = (text, x, y) => {
			const box = context.measureText(text);
			labels.push({
				text, left: x - box.actualBoundingBoxLeft, right: x + box.actualBoundingBoxRight,
				top: y - box.actualBoundingBoxAscent, bottom: y + box.actualBoundingBoxDescent,
			});
		};
		canvas.paint();
		delete context.fillText;
		canvas.paint();
		return labels;
	})(document.querySelector('canvas[data-key=%q]'))`, key)
}

// saveScreenshots saves the page at both widths and in both color schemes, if the
// environment variable MONITORD_SCREENSHOTS names a directory.
func (browser *tab) saveScreenshots(name string) {
	directory := os.Getenv("MONITORD_SCREENSHOTS")
	if directory == "" {
		return
	}
	for _, width := range []int64{phoneWidth, desktopWidth} {
		browser.setWidth(width)
		for _, scheme := range []string{"dark", "light"} {
			_, err := chromedp.Call(browser.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
				Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
			})
			require.NoError(browser.t, err)
			browser.execute("render()")
			image, err := chromedp.Run(browser.ctx, chromedp.FullScreenshot(100))
			require.NoError(browser.t, err)
			path := filepath.Join(directory, fmt.Sprintf("%s-%d-%s.png", name, width, scheme))
			require.NoError(browser.t, os.WriteFile(path, image, 0o600))
		}
	}
}
